// How the ranks of a communicator find each other, and connect when they first need to.
#include <fcntl.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cuda_standin/nccl/comm.hpp"

namespace standin {
namespace {

std::uint64_t reachable_gpus() {
  if (number_from("STANDIN_CONFINED", 0) == 0) return ~std::uint64_t{0};
  std::uint64_t reachable = 0;
  for (const int gpu : visible_gpus()) reachable |= std::uint64_t{1} << gpu;
  return reachable;
}

// NCCL assumes that it can map the memory of a GPU that it cannot see. Since 2.19 it imports that
// memory in a way that fails if a control group hides the GPU.
ncclResult_t check_reach(const Comm& comm, const Fabric::Member& self, const Fabric::Member& peer) {
  if (self.host != peer.host || ((self.reachable >> peer.gpu) & 1U) != 0) return ncclSuccess;
  if (comm.version < NCCL_VERSION(2, 19, 0) || number_from("NCCL_P2P_DISABLE", 0) == 1) {
    return ncclSuccess;
  }
  return refuse(ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
}

bool connects_collectives_at_first_use(const Comm& comm) {
  return comm.version >= NCCL_VERSION(2, 22, 0) && number_from("NCCL_RUNTIME_CONNECT", 1) != 0;
}

ncclResult_t check_gpus_differ(const Comm& comm) {
  if (comm.version >= NCCL_VERSION(2, 30, 0) && number_from("NCCL_MULTI_RANK_GPU_ENABLE", 0) != 0) {
    return ncclSuccess;
  }
  const auto& members = comm.meeting->members;
  for (int rank = 0; rank < comm.size; ++rank) {
    for (int other = 0; other < rank; ++other) {
      if (members.at(other).host == members.at(rank).host &&
          members.at(other).gpu == members.at(rank).gpu) {
        return refuse(ncclInvalidUsage, "Duplicate GPU detected");
      }
    }
  }
  return ncclSuccess;
}

ncclResult_t check_network(const Comm& comm) {
  const auto name = comm.config.fields.find("netName");
  if (name == comm.config.fields.end()) return ncclSuccess;
  for (const char* network : {"Socket", "IB"}) {
    if (::strcasecmp(name->second.c_str(), network) == 0) return ncclSuccess;
  }
  return refuse(ncclInvalidUsage, "there is no network named " + name->second);
}

Fabric::Link other_end_of(Fabric::Link link) {
  if (link == Fabric::collectives) return link;
  return link == Fabric::sends ? Fabric::receives : Fabric::sends;
}

}  // namespace

ncclResult_t create_fabric(Address& address) {
  address = {::getpid(), ::memfd_create("nccl-standin", MFD_CLOEXEC)};
  return ::ftruncate(address.fd, sizeof(Fabric)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t join_fabric(Comm& comm, const Address& address) {
  const auto path = "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.fd);
  const int fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* mapped = ::mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (fd >= 0) ::close(fd);
  if (mapped == MAP_FAILED) return refuse(ncclSystemError, "the maker of the id is gone");
  // Its maker keeps the fabric within the other ranks' reach.
  const int kept = address.pid == ::getpid() ? address.fd : -1;
  comm.meeting = {static_cast<Fabric*>(mapped), [kept](Fabric* fabric) {
                    if (kept >= 0) ::close(kept);
                    ::munmap(fabric, sizeof *fabric);
                  }};

  Fabric::Member& member = comm.meeting->members.at(comm.rank);
  if (const char* host = std::getenv("NCCL_HOSTID")) {
    std::snprintf(member.host.data(), member.host.size(), "%s", host);
  }
  member.gpu = visible_gpus().at(comm.device);
  member.reachable = reachable_gpus();
  member.pid = ::getpid();
  return ncclSuccess;
}

ncclResult_t meet(const Comm& comm) {
  if (comm.connections->aborted) return ncclInternalError;
  if (const ncclResult_t error = check_network(comm)) return error;
  const auto& members = comm.meeting->members;
  for (int rank = 0; rank < comm.size; ++rank) {
    if (members.at(rank).pid == 0) return ncclInProgress;
  }
  for (int rank = 0; rank < comm.size && !connects_collectives_at_first_use(comm); ++rank) {
    if (const ncclResult_t error = check_reach(comm, members.at(comm.rank), members.at(rank))) {
      return error;
    }
  }
  return check_gpus_differ(comm);
}

void ask_for_links(const Comm& comm, const Operation& operation, std::vector<NewLink>& links) {
  Fabric::Member& self = comm.connections->fabric->members.at(comm.connections->rank);
  const auto ask = [&](int rank, Fabric::Link link) {
    const int peer = comm.places.at(rank);
    if (rank == comm.rank || (self.links.at(peer) & link) != 0) return;
    self.links.at(peer) |= link;
    if (link != Fabric::collectives || connects_collectives_at_first_use(comm)) {
      links.push_back({peer, link});
    }
  };
  if (operation.is_collective()) {
    // These are its neighbours in a ring.
    ask((comm.rank + 1) % comm.size, Fabric::collectives);
    ask((comm.rank + comm.size - 1) % comm.size, Fabric::collectives);
  } else {
    ask(operation.peer, operation.kind == Operation::send ? Fabric::sends : Fabric::receives);
  }
}

ncclResult_t connect(const Comm& comm, const std::vector<NewLink>& links) {
  auto& members = comm.connections->fabric->members;
  const int self = comm.connections->rank;
  for (const auto& [peer, link] : links) {
    if (comm.connections->aborted) return ncclInternalError;
    if ((members.at(peer).links.at(self) & other_end_of(link)) == 0) return ncclInProgress;
    if (const ncclResult_t error = check_reach(comm, members.at(self), members.at(peer))) {
      return error;
    }
  }
  // NCCL ends with a handshake, so a rank also waits for the other new links of its peers' groups.
  for (const auto& [peer, link] : links) members.at(self).settled_links.at(peer) |= link;
  for (const auto& [peer, link] : links) {
    if ((members.at(peer).settled_links.at(self) & other_end_of(link)) == 0) return ncclInProgress;
  }
  return ncclSuccess;
}

}  // namespace standin
