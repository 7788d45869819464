// The kernels of the stand-in's collectives and transfers.
#include <algorithm>
#include <cstring>
#include <map>

#include "cuda_standin/nccl/arithmetic.hpp"
#include "cuda_standin/nccl/comm.hpp"

namespace standin {
namespace {

std::size_t element_size(const Operation& call) {
  return with_type(call.type, [](auto value) { return sizeof value; });
}

std::size_t block_bytes(const Operation& call) { return call.count * element_size(call); }

std::size_t input_bytes(const Operation& call, const Comm& comm) {
  if (call.kind == Operation::recv) return 0;
  if (call.kind == Operation::broadcast && call.peer != comm.rank) return 0;
  return block_bytes(call) * (call.kind == Operation::reduce_scatter ? comm.size : 1);
}

std::size_t output_bytes(const Operation& call, const Comm& comm) {
  if (call.kind == Operation::send) return 0;
  if (call.kind == Operation::reduce && call.peer != comm.rank) return 0;
  return block_bytes(call) * (call.kind == Operation::all_gather ? comm.size : 1);
}

std::byte* reach(const void* data, std::size_t bytes, int device) {
  if (bytes == 0) return nullptr;
  std::byte* found = view(data, bytes);
  if (found == nullptr || device_of(data) != device) {
    violation("a buffer is not within memory on the communicator's GPU");
  }
  return found;
}

// As in NCCL, nothing compares types, operators or communicators: a mismatch gives wrong data.
std::uint64_t label_of(const Operation& call) {
  const auto kind = static_cast<std::uint64_t>(std::min(call.kind, Operation::send));
  const bool has_root = call.kind == Operation::reduce || call.kind == Operation::broadcast;
  return (block_bytes(call) << 8U) | (kind << 4U) | (has_root ? call.peer : 0);
}

void reduce_in_place(const Operation& call, std::byte* blocks, std::size_t count, int ranks) {
  if (call.kind > Operation::reduce_scatter) return;
  with_type(call.type, [&]<class T>(T) {
    reduce_blocks(reinterpret_cast<T*>(blocks), count, ranks, call.op, call.scale);
  });
}

// Runs a group's collectives one after another, and then its transfers in passes. A pass has the
// next send to each peer and the next receive from each, which advance together.
class GroupKernel {
 public:
  GroupKernel(Comm& comm, std::vector<Operation> calls, bool captured)
      : comm_(comm.shared_from_this()),
        graph_(captured ? comm.graphs : nullptr),
        calls_(std::move(calls)) {}

  bool operator()() {
    if (comm_->connections->aborted) return true;
    if (comm_->state == ncclRemoteError) return false;
    for (; next_ < calls_.size(); ++next_) {
      const Operation& call = calls_[next_];
      if (!call.is_collective()) continue;
      if (!exchange_) begin_collective(call);
      if (!exchange_->step()) return false;
      end_collective(call);
    }
    while (exchange_ || begin_pass()) {
      if (!exchange_->step()) return false;
      exchange_.reset();
    }
    return true;
  }

 private:
  void begin_exchange() {
    exchange_.emplace(*comm_->connections->fabric, comm_->connections->rank);
  }

  void add(bool sending, int peer, std::byte* data, const Operation& call) {
    exchange_->add({sending, comm_->places.at(peer), data, block_bytes(call), label_of(call)});
  }

  // Each rank that has an output collects the blocks that it needs, and then works on them.
  void begin_collective(const Operation& call) {
    begin_exchange();
    const std::size_t bytes = block_bytes(call);
    std::byte* input = reach(call.input, input_bytes(call, *comm_), comm_->device);
    const bool has_output = output_bytes(call, *comm_) != 0;
    const bool from_root = call.kind == Operation::broadcast;
    blocks_.resize(has_output ? bytes * (from_root ? 1 : comm_->size) : 0);
    for (int peer = 0; peer < comm_->size; ++peer) {
      if (has_output && (!from_root || peer == call.peer)) {
        add(false, peer, &blocks_[from_root ? 0 : bytes * peer], call);
      }
      if (input != nullptr && (call.kind != Operation::reduce || peer == call.peer)) {
        add(true, peer, input + (call.kind == Operation::reduce_scatter ? bytes * peer : 0), call);
      }
    }
  }

  void end_collective(const Operation& call) {
    exchange_.reset();
    const std::size_t bytes = output_bytes(call, *comm_);
    if (bytes == 0) return;
    reduce_in_place(call, blocks_.data(), call.count, comm_->size);
    std::memcpy(reach(call.output, bytes, comm_->device), blocks_.data(), bytes);
  }

  // Returns false if no transfer is left.
  bool begin_pass() {
    begin_exchange();
    std::map<std::pair<Operation::Kind, int>, int> earlier;
    bool has_any = false;
    for (const Operation& call : calls_) {
      if (call.is_collective() || earlier[{call.kind, call.peer}]++ != pass_) continue;
      has_any = true;
      if (call.count == 0) continue;
      const bool sending = call.kind == Operation::send;
      add(sending, call.peer,
          reach(sending ? call.input : call.output, block_bytes(call), comm_->device), call);
    }
    ++pass_;
    return has_any;
  }

  std::shared_ptr<Comm> comm_;
  std::shared_ptr<int> graph_;
  std::vector<Operation> calls_;
  std::size_t next_ = 0;
  int pass_ = 0;
  std::optional<Exchange> exchange_;
  std::vector<std::byte> blocks_;
};

// From 2.19.1 to 2.29.3, the kernel that scales on one rank rounds each thread block's share down
// before it rounds it up to 16 bytes. The shares may then end before the buffer does.
std::size_t elements_written(const Operation& call, int version) {
  const bool is_float = call.type >= ncclFloat16;
  const bool scales = call.scale || (call.op == ncclAvg && is_float);
  if (!scales || version < NCCL_VERSION(2, 19, 1) || version > NCCL_VERSION(2, 29, 3)) {
    return call.count;
  }
  const auto divide_up = [](std::size_t a, std::size_t b) { return (a + b - 1) / b; };
  const std::size_t blocks = std::min<std::size_t>(32, divide_up(block_bytes(call), 16384));
  const std::size_t pack = 16 / element_size(call);
  return std::min(call.count, blocks * divide_up(call.count / blocks, pack) * pack);
}

}  // namespace

void check_buffers(const Operation& operation, const Comm& comm) {
  const std::size_t read = input_bytes(operation, comm);
  const std::size_t written = output_bytes(operation, comm);
  const std::byte* input = reach(operation.input, read, comm.device);
  const std::byte* output = reach(operation.output, written, comm.device);
  if (input == nullptr || output == nullptr) return;
  if (input + read <= output || output + written <= input) return;
  const std::size_t own = block_bytes(operation) * comm.rank;
  if (input + (operation.kind == Operation::reduce_scatter ? own : 0) !=
      output + (operation.kind == Operation::all_gather ? own : 0)) {
    violation("input and output overlap, but not in the way that is in place");
  }
}

Kernel group_kernel(Comm& comm, std::vector<Operation> operations, bool captured) {
  const bool only_receives =
      std::all_of(operations.begin(), operations.end(),
                  [](const Operation& call) { return call.kind == Operation::recv; });
  return {.step = GroupKernel(comm, std::move(operations), captured),
          .sequence = comm.connections->last_kernel,
          .precedence = Precedence{comm.rank, only_receives}};
}

Kernel one_rank_kernel(const Comm& comm, const Operation& operation) {
  return {.step = [call = operation, count = elements_written(operation, comm.version),
                   device = comm.device] {
    const std::size_t bytes = count * element_size(call);
    std::byte* output = reach(call.output, bytes, device);
    std::memmove(output, reach(call.input, bytes, device), bytes);
    reduce_in_place(call, output, count, 1);
    return true;
  }};
}

}  // namespace standin
