#include "backends/nccl/nccl_model.hpp"

#include <array>
#include <optional>

#include "backends/cuda/runtime.hpp"

namespace cohort::nccl {
namespace {

std::optional<ncclDataType_t> type_of(DataType type) {
  switch (type) {
    case DataType::int8:
      return ncclInt8;
    case DataType::uint8:
      return ncclUint8;
    case DataType::int32:
      return ncclInt32;
    case DataType::uint32:
      return ncclUint32;
    case DataType::int64:
      return ncclInt64;
    case DataType::uint64:
      return ncclUint64;
    case DataType::float16:
      return ncclFloat16;
    case DataType::bfloat16:
      return ncclBfloat16;
    case DataType::float32:
      return ncclFloat32;
    case DataType::float64:
      return ncclFloat64;
    default:
      return std::nullopt;
  }
}

std::optional<ncclRedOp_t> op_of(Op op) {
  switch (op) {
    case Op::sum:
      return ncclSum;
    case Op::avg:
      return ncclAvg;
    case Op::product:
      return ncclProd;
    case Op::min:
      return ncclMin;
    case Op::max:
      return ncclMax;
    default:
      return std::nullopt;
  }
}

cudaStream_t stream_of(const Call& call) { return static_cast<cudaStream_t>(call.stream()); }

template <class T>
ncclRedOp_t scaled_sum_as(double scale, ncclComm_t comm) {
  T scalar(static_cast<std::conditional_t<sizeof(T) == 2, float, T>>(scale));
  ncclRedOp_t op{};
  check(ncclRedOpCreatePreMulSum(&op, &scalar, *type_of(data_type_of<T>), ncclScalarHostImmediate,
                                 comm),
        "ncclRedOpCreatePreMulSum");
  return op;
}

ncclRedOp_t scaled_sum(double scale, DataType type, ncclComm_t comm) {
  switch (type) {
    case DataType::float16:
      return scaled_sum_as<float16>(scale, comm);
    case DataType::bfloat16:
      return scaled_sum_as<bfloat16>(scale, comm);
    case DataType::float32:
      return scaled_sum_as<float>(scale, comm);
    default:
      return scaled_sum_as<double>(scale, comm);
  }
}

// The sender and the receiver both know a block's size, so both skip an empty block.
void send_block(ConstBuffer block, int peer, ncclComm_t comm, const Call& call) {
  if (block.count() == 0) return;
  check(ncclSend(block.data(), block.count(), ncclUint8, peer, comm, stream_of(call)), "ncclSend");
}

void recv_block(Buffer block, int peer, ncclComm_t comm, const Call& call) {
  if (block.count() == 0) return;
  check(ncclRecv(block.data(), block.count(), ncclUint8, peer, comm, stream_of(call)), "ncclRecv");
}

void copy_own_block(ConstBuffer from, Buffer to, int rank, ncclComm_t comm, const Call& call) {
  if (from.data() == to.data()) return;
  send_block(from, rank, comm, call);
  recv_block(to, rank, comm, call);
}

template <class View, class Fn>
void for_each_chunk(View message, const Call& call, const Fn& fn) {
  for (std::size_t first = 0; first < message.count(); first += call.block_count()) {
    fn(message.slice(first, std::min(call.block_count(), message.count() - first)));
  }
}

// The PCI address and node of a GPU, by which NCCL itself detects two ranks on one GPU. Its
// "Duplicate GPU" error does not name those ranks to the others, so cohort checks first.
std::string gpu_identity(const Host& host, int device) {
  std::array<char, 32> bus{};
  cuda::check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), device), "cudaDeviceGetPCIBusId");
  const char* host_id = std::getenv("NCCL_HOSTID");
  return std::string(bus.data()) + " on node " +
         (host_id != nullptr ? host_id : std::to_string(host.node_of(host.rank())));
}

void refuse_shared_gpu(const Host& host, int device) {
  const char* allowed = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  host.store_set("gpu/" + std::to_string(host.rank()), gpu_identity(host, device));
  if (allowed != nullptr && std::string_view(allowed) == "1") return;
  std::map<std::string, int> users;
  for (int rank = 0; rank < host.world_size(); ++rank) {
    if (host.node_of(rank) != host.node_of(host.rank())) continue;
    const auto [user, is_first] =
        users.emplace(host.store_get("gpu/" + std::to_string(rank)), rank);
    if (is_first) continue;
    throw std::runtime_error(
        "rank " + std::to_string(user->second) + " and rank " + std::to_string(rank) +
        " are on the same GPU (" + user->first +
        "), which NCCL does not allow; start one rank for each GPU, or use shm or gloo");
  }
}

}  // namespace

NcclModel::NcclModel(const Host& host)
    : host_(host),
      device_(host.parent() != nullptr ? static_cast<NcclModel*>(host.parent())->device_
                                       : host.device_among(cuda::count_devices())),
      is_world_(host.parent() == nullptr),
      comm_(host, device_) {
  if (is_world_) {
    refuse_shared_gpu(host, device_);
    void* byte = nullptr;
    cuda::check(cudaMalloc(&byte, 1), "cudaMalloc");
    barrier_byte_ = {byte, cudaFree};
    pending_closes_ = std::make_shared<int>();
  } else {
    barrier_byte_ = static_cast<NcclModel*>(host.parent())->barrier_byte_;
    pending_closes_ = static_cast<NcclModel*>(host.parent())->pending_closes_;
  }
  // ncclCommSplit needs every rank of the parent, but only a group's members construct a model. So
  // a group is connected from scratch.
  comm_.connect("id", host.rank(), host.world_size());
}

NcclModel::~NcclModel() {
  for (cudaEvent_t event : spare_events_) static_cast<void>(cudaEventDestroy(event));
}

void NcclModel::capabilities(cohort_capabilities& capabilities) const {
  capabilities.flags = COHORT_TAKES_CUDA_MEMORY | COHORT_STREAM_ORDERED | COHORT_SCALES_SUMS;
  capabilities.device = device_;
}

bool NcclModel::reduces(DataType type, Op op) const { return type_of(type) && op_of(op); }

template <class Calls>
void NcclModel::enqueue_reduction(const Call& call, const Calls& calls) {
  const DataType type = call.input().type();
  const double scale = call.raw().scale;
  ncclRedOp_t op = *op_of(call.op());
  if (scale != 0) comm_.with_handle([&](ncclComm_t comm) { op = scaled_sum(scale, type, comm); });
  comm_.enqueue([&](ncclComm_t comm) { calls(*type_of(type), op, comm); });
  if (scale != 0) {
    comm_.with_handle(
        [&](ncclComm_t comm) { check(ncclRedOpDestroy(op, comm), "ncclRedOpDestroy"); });
  }
}

// NCCL has no barrier and skips empty calls, so this reduces one byte.
void NcclModel::barrier(const Call& call) {
  void* byte = barrier_byte_.get();
  comm_.enqueue([&](ncclComm_t comm) {
    check(ncclAllReduce(byte, byte, 1, ncclUint8, ncclMax, comm, stream_of(call)), "ncclAllReduce");
  });
}

void NcclModel::all_reduce(const Call& call) {
  enqueue_reduction(call, [&](ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
    check(ncclAllReduce(call.input().data(), call.output().data(), call.input().count(), type, op,
                        comm, stream_of(call)),
          "ncclAllReduce");
  });
}

void NcclModel::reduce(const Call& call) {
  enqueue_reduction(call, [&](ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
    check(ncclReduce(call.input().data(), call.output().data(), call.input().count(), type, op,
                     call.root(), comm, stream_of(call)),
          "ncclReduce");
  });
}

void NcclModel::reduce_scatter(const Call& call) {
  enqueue_reduction(call, [&](ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
    check(ncclReduceScatter(call.input().data(), call.output().data(), call.output().count(), type,
                            op, comm, stream_of(call)),
          "ncclReduceScatter");
  });
}

void NcclModel::reduce_scatter_v(const Call& call) {
  enqueue_reduction(call, [&](ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm) {
    std::size_t first = 0;
    for (int root = 0; root < get_world_size(); first += call.input_count(root++)) {
      const ConstBuffer block = call.input().slice(first, call.input_count(root));
      if (block.count() == 0) continue;
      void* result = root == get_rank() ? call.output().data() : nullptr;
      check(ncclReduce(block.data(), result, block.count(), type, op, root, comm, stream_of(call)),
            "ncclReduce");
    }
  });
}

void NcclModel::broadcast(const Call& call) {
  const Buffer data = call.output();
  comm_.enqueue([&](ncclComm_t comm) {
    check(ncclBroadcast(data.data(), data.data(), data.count(), ncclUint8, call.root(), comm,
                        stream_of(call)),
          "ncclBroadcast");
  });
}

void NcclModel::all_gather(const Call& call) {
  comm_.enqueue([&](ncclComm_t comm) {
    check(ncclAllGather(call.input().data(), call.output().data(), call.input().count(), ncclUint8,
                        comm, stream_of(call)),
          "ncclAllGather");
  });
}

void NcclModel::all_gather_v(const Call& call) {
  comm_.enqueue([&](ncclComm_t comm) {
    std::size_t first = 0;
    for (int root = 0; root < get_world_size(); first += call.output_count(root++)) {
      const Buffer block = call.output().slice(first, call.output_count(root));
      if (block.count() == 0) continue;
      const void* source = root == get_rank() ? call.input().data() : block.data();
      check(ncclBroadcast(source, block.data(), block.count(), ncclUint8, root, comm,
                          stream_of(call)),
            "ncclBroadcast");
    }
  });
}

void NcclModel::gather_v(const Call& call) {
  comm_.enqueue([&](ncclComm_t comm) {
    if (get_rank() != call.root()) return send_block(call.input(), call.root(), comm, call);
    std::size_t first = 0;
    for (int peer = 0; peer < get_world_size(); first += call.output_count(peer++)) {
      const Buffer block = call.output().slice(first, call.output_count(peer));
      if (peer == get_rank()) {
        copy_own_block(call.input(), block, peer, comm, call);
      } else {
        recv_block(block, peer, comm, call);
      }
    }
  });
}

void NcclModel::scatter_v(const Call& call) {
  comm_.enqueue([&](ncclComm_t comm) {
    if (get_rank() != call.root()) return recv_block(call.output(), call.root(), comm, call);
    std::size_t first = 0;
    for (int peer = 0; peer < get_world_size(); first += call.input_count(peer++)) {
      const ConstBuffer block = call.input().slice(first, call.input_count(peer));
      if (peer == get_rank()) {
        copy_own_block(block, call.output(), peer, comm, call);
      } else {
        send_block(block, peer, comm, call);
      }
    }
  });
}

void NcclModel::all_to_all_v(const Call& call) {
  comm_.enqueue([&](ncclComm_t comm) {
    std::size_t sent = 0;
    std::size_t received = 0;
    for (int peer = 0; peer < get_world_size(); ++peer) {
      send_block(call.input().slice(sent, call.input_count(peer)), peer, comm, call);
      recv_block(call.output().slice(received, call.output_count(peer)), peer, comm, call);
      sent += call.input_count(peer);
      received += call.output_count(peer);
    }
  });
}

void NcclModel::send(const Call& call) {
  channel_between(get_rank(), call.destination()).enqueue([&](ncclComm_t comm) {
    for_each_chunk(call.input(), call,
                   [&](ConstBuffer chunk) { send_block(chunk, 1, comm, call); });
  });
}

void NcclModel::recv(const Call& call) {
  channel_between(call.source(), get_rank()).enqueue([&](ncclComm_t comm) {
    for_each_chunk(call.output(), call, [&](Buffer chunk) { recv_block(chunk, 0, comm, call); });
  });
}

// NCCL runs one communicator's calls in order, so a pending receive would hold up all later calls.
// Each direction between two ranks therefore gets a communicator of its own, on first use. In it
// the source is rank 0 and the destination is rank 1.
Comm& NcclModel::channel_between(int source, int destination) {
  std::unique_lock lock(mutex_);
  Comm& comm = channels_.try_emplace({source, destination}, host_, device_).first->second;
  if (aborted_) comm.abort();
  lock.unlock();
  comm.connect("id/" + std::to_string(source) + '/' + std::to_string(destination),
               source == get_rank() ? 0 : 1, 2);
  return comm;
}

void NcclModel::poll() {
  comm_.poll();
  const std::lock_guard lock(mutex_);
  for (auto& [ends, comm] : channels_) comm.poll();
}

void* NcclModel::request_for(const Call& call) {
  cudaEvent_t event = nullptr;
  if (const std::lock_guard lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) event = cuda::create_event();
  const cudaError_t recorded = cudaEventRecord(event, stream_of(call));
  if (recorded != cudaSuccess) request_free(event);
  cuda::check(recorded, "cudaEventRecord");
  return event;
}

bool NcclModel::request_test(void* request) {
  cuda::use_device(device_);
  return cuda::is_complete(static_cast<cudaEvent_t>(request));
}

void NcclModel::request_order(void* request, void* stream) {
  cuda::use_device(device_);
  cuda::order_after(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(request));
}

void NcclModel::request_free(void* request) noexcept {
  const std::lock_guard lock(mutex_);
  spare_events_.push_back(static_cast<cudaEvent_t>(request));
}

void NcclModel::finalize() {
  for (Comm* comm : all_comms()) comm->close(pending_closes_);
  // The world is finalized last and on all ranks together, so it can wait for every
  // ncclCommDestroy.
  const auto deadline = std::chrono::steady_clock::now() + host_.timeout();
  while (is_world_ && pending_closes_.use_count() > 1) {
    host_.check_job();
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error("ncclCommDestroy timed out");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

void NcclModel::abort() noexcept {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
  comm_.abort();
  for (auto& [ends, comm] : channels_) comm.abort();
}

std::vector<Comm*> NcclModel::all_comms() {
  const std::lock_guard lock(mutex_);
  std::vector<Comm*> comms{&comm_};
  for (auto& [ends, comm] : channels_) comms.push_back(&comm);
  return comms;
}

}  // namespace cohort::nccl
