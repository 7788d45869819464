// Creates, splits and ends the stand-in's communicators.
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "cuda_standin/nccl/comm.hpp"

namespace standin {
namespace {

void give_own_connections(Comm& comm) {
  comm.connections = std::make_shared<Connections>();
  comm.connections->fabric = comm.meeting;
  comm.connections->rank = comm.rank;
  comm.places.resize(comm.size);
  std::iota(comm.places.begin(), comm.places.end(), 0);
}

ncclComm_t publish(const std::shared_ptr<Comm>& comm) {
  auto* handle = reinterpret_cast<ncclComm_t>(comm.get());
  open_comms()[handle] = comm;
  Counters& counters = mutable_counters();
  ++counters.created;
  ++counters.communicators;
  if (comm->connections->users++ == 0) ++counters.connection_sets;
  return handle;
}

std::shared_ptr<Comm> withdraw(ncclComm_t handle) {
  auto comm = comm_of(handle).shared_from_this();
  open_comms().erase(handle);
  comm->job = nullptr;
  Counters& counters = mutable_counters();
  --counters.communicators;
  counters.registered -= static_cast<int>(comm->registrations.size());
  if (Connections& connections = *comm->connections; --connections.users == 0) {
    --counters.connection_sets;
    if (connections.fabric) connections.fabric->members.at(connections.rank).closing = true;
  }
  return comm;
}

// One rank's part in ncclCommSplit.
class Splitting {
 public:
  /// `child` is null for a rank without a color.
  Splitting(std::shared_ptr<Comm> parent, std::shared_ptr<Comm> child, ncclComm_t* handle,
            const Fabric::Split& offer)
      : parent_(std::move(parent)), child_(std::move(child)), handle_(handle), offer_(offer) {
    Fabric::Member& self = parent_->meeting->members.at(parent_->rank);
    number_ = self.split_count;
    self.splits.at(number_ % 2) = offer;
    ++self.split_count;
  }

  // NCCL writes the handle when the split ends, even if it has failed or was aborted.
  ncclResult_t operator()() {
    const ncclResult_t result = advance();
    if (result == ncclInProgress || !child_) return result;
    if (!child_->meeting || child_->rank != 0) ::close(offer_.address.fd);
    if (!child_->connections) give_own_connections(*child_);
    child_->state = result;
    *handle_ = publish(child_);
    return result;
  }

 private:
  ncclResult_t advance() {
    if (parent_->connections->aborted) return ncclInternalError;
    for (int rank = 0; rank < parent_->size; ++rank) {
      if (parent_->meeting->members.at(rank).split_count <= number_) return ncclInProgress;
    }
    if (!child_) return ncclSuccess;
    if (!child_->meeting) {
      if (const ncclResult_t error = form_child()) return error;
    }
    return meet(*child_);
  }

  [[nodiscard]] const Fabric::Split& offer_of(int rank) const {
    return parent_->meeting->members.at(rank).splits.at(number_ % 2);
  }

  ncclResult_t form_child() {
    std::vector<int> ranks;
    for (int rank = 0; rank < parent_->size; ++rank) {
      if (offer_of(rank).color == offer_.color) ranks.push_back(rank);
    }
    std::sort(ranks.begin(), ranks.end(), [&](int a, int b) {
      return std::pair(offer_of(a).key, a) < std::pair(offer_of(b).key, b);
    });
    child_->size = static_cast<int>(ranks.size());
    child_->rank =
        static_cast<int>(std::find(ranks.begin(), ranks.end(), parent_->rank) - ranks.begin());
    if (const ncclResult_t error = join_fabric(*child_, offer_of(ranks[0]).address)) return error;
    // The parent's setting decides this. The child's own is for its children.
    if (parent_->config.split_share) {
      child_->connections = parent_->connections;
      for (const int rank : ranks) child_->places.push_back(parent_->places.at(rank));
    } else {
      give_own_connections(*child_);
    }
    return ncclSuccess;
  }

  std::shared_ptr<Comm> parent_;
  std::shared_ptr<Comm> child_;
  ncclComm_t* handle_;
  Fabric::Split offer_;
  unsigned number_ = 0;
};

bool has_live_graphs(const Comm& comm) { return comm.graphs.use_count() > 1; }

bool is_alive(pid_t pid) {
  char first = 0;
  return ::readlink(("/proc/" + std::to_string(pid) + "/exe").c_str(), &first, 1) > 0;
}

// NCCL's proxy thread serves the other ranks of its node until they close too.
bool have_peers_closed(const Connections& connections) {
  if (connections.users != 0 || connections.aborted || !connections.fabric) return true;
  const auto& members = connections.fabric->members;
  return std::all_of(members.begin(), members.end(), [](const Fabric::Member& member) {
    return member.pid == 0 || member.closing || !is_alive(member.pid);
  });
}

// Since 2.24, ending a communicator is a group of its own.
void check_thread_before_ending(const Comm& comm) {
  if (comm.version >= NCCL_VERSION(2, 24, 0)) check_thread_is_clear();
}

[[noreturn]] void hang(Guard& guard) {
  guard.unlock();
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace
}  // namespace standin

using namespace standin;

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  Address address{};
  const ncclResult_t result = create_fabric(address);
  std::memcpy(uniqueId->internal, &address, sizeof address);
  return result;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  auto guard = lock();
  check_thread_is_clear();
  *comm = nullptr;
  if (const int code = injected(__func__); code != 0) return static_cast<ncclResult_t>(code);
  if (nranks > Fabric::max_ranks) return refuse(ncclInvalidArgument, "the stand-in takes 8 ranks");
  if (rank < 0 || rank >= nranks) return refuse(ncclInvalidArgument, "bad rank");
  const auto made = std::make_shared<Comm>();
  made->version = nccl_version();
  made->rank = rank;
  made->size = nranks;
  if (const ncclResult_t error = read_config(config, made->version, made->config)) return error;
  if (cudaGetDevice(&made->device) != cudaSuccess) return ncclUnhandledCudaError;
  Address address{};
  std::memcpy(&address, commId.internal, sizeof address);
  if (const ncclResult_t error = join_fabric(*made, address)) return error;
  give_own_connections(*made);
  *comm = publish(made);
  return begin({made.get()}, guard, {[made] { return meet(*made); }});
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

// A non-blocking split returns success at once. It is the parent that is then in progress.
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config) {
  require_version(__func__, NCCL_VERSION(2, 18, 0));
  auto guard = lock();
  Comm& parent = comm_of(comm);
  if (const ncclResult_t state = ensure_ready(parent)) return state;
  check_thread_is_clear();
  *newcomm = nullptr;
  if (const int code = injected(__func__); code != 0) return static_cast<ncclResult_t>(code);
  Fabric::Split offer{color, key, {}};
  std::shared_ptr<Comm> child;
  if (color != NCCL_SPLIT_NOCOLOR) {
    child = std::make_shared<Comm>();
    child->version = parent.version;
    child->device = parent.device;
    child->config = parent.config;
    if (const ncclResult_t error = read_config(config, child->version, child->config)) return error;
    if (const ncclResult_t error = create_fabric(offer.address)) return error;
  }
  const ncclResult_t result =
      begin({&parent}, guard, {Splitting(parent.shared_from_this(), child, newcomm, offer)});
  return result == ncclInProgress ? ncclSuccess : result;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  auto guard = lock();
  const auto self = comm_of(comm).shared_from_this();
  if (const ncclResult_t state = ensure_ready(*self)) return state;
  check_thread_is_clear();
  if (std::exchange(self->finalized, true)) return refuse(ncclInvalidArgument, "finalized twice");
  const auto drain = [self] {
    const bool is_idle = has_passed(*self->connections->last_kernel) && !has_live_graphs(*self);
    return is_idle ? ncclSuccess : ncclInProgress;
  };
  return begin({self.get()}, guard, {drain});
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  auto guard = lock();
  if (const ncclResult_t state = ensure_ready(comm_of(comm))) return state;
  const auto self = withdraw(comm);
  check_thread_before_ending(*self);
  wait_until(guard, [&] {
    return has_passed(*self->connections->last_kernel) && !has_live_graphs(*self) &&
           have_peers_closed(*self->connections);
  });
  guard.unlock();
  wait_for_all_work();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  auto guard = lock();
  const int fault = injected(__func__);
  if (fault < 0) inject(__func__, fault);
  if (fault == hang_without_ending_kernels) hang(guard);
  Comm& aborted = comm_of(comm);
  aborted.connections->aborted = true;
  // NCCL waits for the call in progress, which the flag cuts short.
  if (const auto job = aborted.job; job && job->result == ncclInProgress) {
    job->result = job->step();
  }
  clear_thread_of(aborted);
  const auto self = withdraw(comm);
  check_thread_before_ending(*self);
  if (fault == hang_after_ending_kernels) hang(guard);
  wait_until(guard, [&] {
    return has_passed(*self->connections->last_kernel) && !has_live_graphs(*self);
  });
  guard.unlock();
  wait_for_all_work();
  return static_cast<ncclResult_t>(fault);
}
