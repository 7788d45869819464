// The stand-in's libnccl. It has no function that came after NCCL 2.18.
#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <thread>
#include <utility>

#include "cuda_standin/arithmetic.hpp"
#include "cuda_standin/fabric.hpp"
#include "cuda_standin/gpu.hpp"

namespace standin {
namespace {

enum class Kind : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  send,
  recv
};

struct Operation {
  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // Or the root.
  ncclComm_t comm;
  cudaStream_t stream;
  std::optional<double> scale{};

  [[nodiscard]] std::size_t bytes() const {
    return count * with_type(type, [](auto value) { return sizeof value; });
  }
  [[nodiscard]] bool is_collective() const { return kind < Kind::send; }
  [[nodiscard]] bool has_root() const { return kind == Kind::reduce || kind == Kind::broadcast; }
};

struct Comm : std::enable_shared_from_this<Comm> {
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  int listener = -1;  // Keeps the fabric within the other ranks' reach.
  Fabric* fabric = nullptr;

  ncclResult_t state = ncclSuccess;
  std::function<ncclResult_t()> pending;
  int polls = 0;
  std::thread::id grouped_by;
  bool aborted = false;
  Mark last;
  std::map<int, std::pair<ncclDataType_t, double>> scaled_sums;

  ~Comm() {
    if (listener >= 0) ::close(listener);
    ::munmap(fabric, sizeof *fabric);
  }
};

struct Address {
  pid_t pid;
  int fd;
};

std::map<ncclComm_t, std::shared_ptr<Comm>>& comms() {
  static auto* const all = new std::map<ncclComm_t, std::shared_ptr<Comm>>;
  return *all;
}

thread_local int group_depth = 0;
thread_local ncclResult_t group_error = ncclSuccess;
thread_local std::vector<Operation> grouped;
std::array<char, 256> last_error{};

ncclResult_t refuse(ncclResult_t code, const char* reason) {
  std::snprintf(last_error.data(), last_error.size(), "%s", reason);
  return code;
}

Comm& comm_of(ncclComm_t handle) {
  const auto found = comms().find(handle);
  if (found == comms().end()) violation("a communicator was used after its end");
  Comm& comm = *found->second;
  if (comm.grouped_by != std::thread::id() && comm.grouped_by != std::this_thread::get_id()) {
    violation("two threads are inside one communicator");
  }
  return comm;
}

ncclResult_t ready(const Comm& comm) {
  if (comm.state != ncclInProgress) return comm.state;
  return refuse(ncclInvalidArgument, "the previous call is still in progress");
}

// Starts a call that finishes when `step` says so: at once, or as it is polled.
ncclResult_t begin(Comm& comm, std::unique_lock<std::recursive_mutex>& guard,
                   std::function<ncclResult_t()> step) {
  if (!comm.blocking) {
    comm.pending = std::move(step);
    comm.polls = 0;
    return comm.state = ncclInProgress;
  }
  while ((comm.state = step()) == ncclInProgress) {
    guard.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(100));
    guard.lock();
  }
  return comm.state;
}

ncclResult_t meet(const Comm& comm) {
  const auto& members = comm.fabric->members;
  for (int rank = 0; rank < comm.size; ++rank) {
    if (members.at(rank).pid == 0) return ncclInProgress;
    for (int other = 0; other < rank; ++other) {
      if (members.at(other).gpu == members.at(rank).gpu) {
        return refuse(ncclInvalidUsage, "Duplicate GPU detected");
      }
    }
  }
  return ncclSuccess;
}

std::size_t input_bytes(const Operation& call, const Comm& comm) {
  if (call.kind == Kind::recv || (call.kind == Kind::broadcast && call.peer != comm.rank)) return 0;
  return call.bytes() * (call.kind == Kind::reduce_scatter ? comm.size : 1);
}

std::size_t output_bytes(const Operation& call, const Comm& comm) {
  if (call.kind == Kind::send || (call.kind == Kind::reduce && call.peer != comm.rank)) return 0;
  return call.bytes() * (call.kind == Kind::all_gather ? comm.size : 1);
}

std::byte* reach(const void* data, std::size_t bytes, const Comm& comm) {
  if (bytes == 0) return nullptr;
  std::byte* found = view(data, bytes);
  if (found == nullptr || device_of(data) != comm.device) {
    violation("a buffer is not within memory on the communicator's GPU");
  }
  return found;
}

void check_buffers(const Operation& call, const Comm& comm) {
  const std::byte* input = reach(call.input, input_bytes(call, comm), comm);
  const std::byte* output = reach(call.output, output_bytes(call, comm), comm);
  if (input == nullptr || output == nullptr) return;
  if (input + input_bytes(call, comm) <= output || output + output_bytes(call, comm) <= input)
    return;
  const std::size_t own = call.bytes() * comm.rank;
  if (input + (call.kind == Kind::reduce_scatter ? own : 0) !=
      output + (call.kind == Kind::all_gather ? own : 0)) {
    violation("input and output overlap, but not in the way that is in place");
  }
}

// As in NCCL, nothing compares types or operators: a mismatch there gives wrong data.
std::uint64_t label_of(const Operation& call) {
  const auto kind = static_cast<std::uint64_t>(std::min(call.kind, Kind::send));
  return (call.bytes() << 8U) | (kind << 4U) | (call.has_root() ? call.peer : 0);
}

// Each rank that has an output collects the blocks that it needs, and then works on them.
std::function<bool()> collective_kernel(const Operation& call, const Comm& comm) {
  const std::size_t bytes = call.bytes();
  std::byte* input = reach(call.input, input_bytes(call, comm), comm);
  std::byte* output = reach(call.output, output_bytes(call, comm), comm);
  const auto blocks = std::make_shared<std::vector<std::byte>>();
  return [=, &comm, exchange = std::optional<Exchange>()]() mutable {
    if (!exchange) {
      exchange.emplace(*comm.fabric, comm.rank);
      const bool from_root = call.kind == Kind::broadcast;
      blocks->resize(output == nullptr ? 0 : bytes * (from_root ? 1 : comm.size));
      for (int peer = 0; peer < comm.size; ++peer) {
        if (output != nullptr && (!from_root || peer == call.peer)) {
          exchange->add(
              {false, peer, &(*blocks)[from_root ? 0 : bytes * peer], bytes, label_of(call)});
        }
        if (input != nullptr && (call.kind != Kind::reduce || peer == call.peer)) {
          const std::size_t offset = call.kind == Kind::reduce_scatter ? bytes * peer : 0;
          exchange->add({true, peer, input + offset, bytes, label_of(call)});
        }
      }
    }
    if (!exchange->step()) return false;
    if (output == nullptr) return true;
    if (call.kind <= Kind::reduce_scatter) {
      with_type(call.type, [&]<class T>(T) {
        reduce_blocks(reinterpret_cast<T*>(blocks->data()), call.count, comm.size, call.op,
                      call.scale);
      });
    }
    std::memcpy(output, blocks->data(), output_bytes(call, comm));
    return true;
  };
}

// One communicator's kernels run in order, whatever their streams.
void launch_group(Comm& comm, const std::vector<Operation>& calls) {
  const auto run = [&](cudaStream_t stream, std::function<bool()> kernel) {
    comm.last = launch_after(
        stream, comm.last, [owner = comm.shared_from_this(), kernel = std::move(kernel)] {
          return owner->aborted || (owner->state != ncclRemoteError && kernel());
        });
  };
  Exchange exchange(*comm.fabric, comm.rank);
  for (const Operation& call : calls) {
    if (call.is_collective()) {
      run(call.stream, collective_kernel(call, comm));
    } else {
      const bool sending = call.kind == Kind::send;
      std::byte* data = reach(sending ? call.input : call.output, call.bytes(), comm);
      exchange.add({sending, call.peer, data, call.bytes(), label_of(call)});
    }
  }
  run(calls.back().stream, [exchange]() mutable { return exchange.step(); });
}

ncclResult_t validate(Operation& call, const Comm& comm) {
  if (const ncclResult_t state = ready(comm); state != ncclSuccess) return state;
  if (call.type < ncclInt8 || call.type > ncclBfloat16)
    return refuse(ncclInvalidArgument, "bad type");
  if (call.peer < 0 || call.peer >= comm.size) return refuse(ncclInvalidArgument, "bad rank");
  if (call.op > ncclAvg) {
    const auto found = comm.scaled_sums.find(call.op);
    if (found == comm.scaled_sums.end() || found->second.first != call.type) {
      return refuse(ncclInvalidArgument, "bad operator");
    }
    call.scale = found->second.second;
  }
  if (call.stream == cudaStreamPerThread && !comm.blocking) {
    violation("a non-blocking call is launched by another thread, so cudaStreamPerThread is wrong");
  }
  if (device_of(call.stream) != comm.device) violation("the stream is on another GPU");
  if (!grouped.empty() && (grouped[0].comm != call.comm || grouped[0].stream != call.stream)) {
    violation("the stand-in takes one communicator and one stream in a group");
  }
  check_buffers(call, comm);
  return ncclSuccess;
}

ncclResult_t enqueue(const char* name, Operation call) {
  ncclGroupStart();
  auto guard = lock();
  Comm& comm = comm_of(call.comm);
  ++mutable_counters().nccl_calls;
  auto result = static_cast<ncclResult_t>(injected(name));
  if (result == ncclSuccess) result = validate(call, comm);
  if (result != ncclSuccess) {
    group_error = result;
  } else if (call.count != 0) {
    comm.grouped_by = std::this_thread::get_id();
    grouped.push_back(call);
  }
  guard.unlock();
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

bool is_alive(pid_t pid) {
  char first = 0;
  return ::readlink(("/proc/" + std::to_string(pid) + "/exe").c_str(), &first, 1) > 0;
}

std::shared_ptr<Comm> remove(ncclComm_t handle) {
  auto comm = comm_of(handle).shared_from_this();
  comms().erase(handle);
  --mutable_counters().communicators;
  comm->pending = nullptr;
  comm->fabric->members.at(comm->rank).closing = true;
  return comm;
}

}  // namespace
}  // namespace standin

using namespace standin;

ncclResult_t ncclGetVersion(int* version) {
  *version = number_from("STANDIN_NCCL", NCCL_VERSION(2, 18, 1));
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array texts{"no error",
                             "unhandled cuda error",
                             "unhandled system error",
                             "internal error",
                             "invalid argument",
                             "invalid usage",
                             "remote process exited or there was a network error",
                             "in progress"};
  return texts.at(result);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_error.data(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  const Address address{::getpid(), ::memfd_create("nccl-standin", MFD_CLOEXEC)};
  if (::ftruncate(address.fd, sizeof(Fabric)) != 0) return ncclSystemError;
  std::memcpy(uniqueId->internal, &address, sizeof address);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  auto guard = lock();
  if (const int code = injected(__func__); code != 0) return static_cast<ncclResult_t>(code);
  if (nranks > Fabric::max_ranks) return refuse(ncclInvalidArgument, "the stand-in takes 8 ranks");
  Address address{};
  std::memcpy(&address, commId.internal, sizeof address);
  const auto path = "/proc/" + std::to_string(address.pid) + "/fd/" + std::to_string(address.fd);
  const int fd = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* fabric = ::mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  ::close(fd);
  if (fabric == MAP_FAILED) return refuse(ncclSystemError, "the maker of the id is gone");

  const auto made = std::make_shared<Comm>();
  made->rank = rank;
  made->size = nranks;
  made->blocking = config == nullptr || config->blocking != 0;
  made->listener = address.pid == ::getpid() ? address.fd : -1;
  made->fabric = static_cast<Fabric*>(fabric);
  if (cudaGetDevice(&made->device) != cudaSuccess) return ncclUnhandledCudaError;
  Fabric::Member& member = made->fabric->members.at(rank);
  cudaDeviceGetPCIBusId(member.gpu.data(), 16, made->device);
  if (const char* host = std::getenv("NCCL_HOSTID")) std::strncpy(&member.gpu[16], host, 64);
  member.pid = ::getpid();

  *comm = reinterpret_cast<ncclComm_t>(made.get());
  comms()[*comm] = made;
  ++mutable_counters().created;
  ++mutable_counters().communicators;
  return begin(*made, guard, [&comm = *made] { return meet(comm); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto guard = lock();
  Comm& self = comm_of(comm);
  if (self.state == ncclInProgress && ++self.polls >= 2) self.state = self.pending();
  if (self.state == ncclSuccess) self.state = static_cast<ncclResult_t>(injected("async"));
  *asyncError = self.state;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  auto guard = lock();
  Comm& self = comm_of(comm);
  if (const ncclResult_t state = ready(self); state != ncclSuccess) return state;
  return begin(self, guard,
               [&self] { return has_passed(self.last) ? ncclSuccess : ncclInProgress; });
}

// It waits for the other ranks to close too, as NCCL's proxy thread does for those on its node.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  auto guard = lock();
  if (const ncclResult_t state = ready(comm_of(comm)); state != ncclSuccess) return state;
  const auto self = remove(comm);
  guard.unlock();
  for (const Fabric::Member& member : self->fabric->members) {
    while (member.pid != 0 && !member.closing && is_alive(member.pid)) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
  cudaDeviceSynchronize();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  auto guard = lock();
  remove(comm)->aborted = true;
  guard.unlock();
  cudaDeviceSynchronize();
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t /*residence*/, ncclComm_t comm) {
  const auto guard = lock();
  Comm& self = comm_of(comm);
  int id = ncclNumOps;
  while (self.scaled_sums.contains(id)) ++id;
  const auto read = [&]<class T>(T) { return static_cast<double>(*static_cast<T*>(scalar)); };
  self.scaled_sums[id] = {datatype, with_type(datatype, read)};
  *op = static_cast<ncclRedOp_t>(id);
  return ready(self);
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  const auto guard = lock();
  return comm_of(comm).scaled_sums.erase(op) == 1 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  auto guard = lock();
  if (group_depth == 0) return refuse(ncclInvalidUsage, "not in a group");
  if (--group_depth != 0) return ncclSuccess;
  const std::vector<Operation> calls = std::exchange(grouped, {});
  const ncclResult_t error = std::exchange(group_error, ncclSuccess);
  if (calls.empty()) return error;
  Comm& comm = comm_of(calls[0].comm);
  comm.grouped_by = {};
  if (error != ncclSuccess) return error;
  int unmatched = 0;
  for (const Operation& call : calls) {
    if (!call.is_collective() && call.peer == comm.rank)
      unmatched += call.kind == Kind::send ? 1 : -1;
  }
  if (unmatched != 0)
    return refuse(ncclInvalidUsage, "a send to itself needs its receive in the group");
  return begin(comm, guard, [&comm, calls] {
    // The poll may come from a thread with another current GPU, and so another default stream.
    int device = 0;
    cudaGetDevice(&device);
    cudaSetDevice(comm.device);
    launch_group(comm, calls);
    cudaSetDevice(device);
    return ncclSuccess;
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue(__func__,
                 {Kind::all_reduce, sendbuff, recvbuff, count, datatype, op, 0, comm, stream});
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__,
                 {Kind::reduce, sendbuff, recvbuff, count, datatype, op, root, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return enqueue(__func__, {Kind::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, op, 0,
                            comm, stream});
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__, {Kind::all_gather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0,
                            comm, stream});
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return enqueue(__func__, {Kind::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root,
                            comm, stream});
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__,
                 {Kind::send, sendbuff, nullptr, count, datatype, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return enqueue(__func__,
                 {Kind::recv, nullptr, recvbuff, count, datatype, ncclSum, peer, comm, stream});
}
