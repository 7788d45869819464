// The NCCL calls behind each operation. They use only functions that NCCL 2.18 has.
#include "backends/nccl/operations.hpp"

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <type_traits>

#include "backends/nccl/library.hpp"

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

ncclResult_t checked(ncclResult_t result, const char* call) {
  check(result, call);
  return result;
}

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

// With one rank, every reduction copies or scales its input. From 2.19.1 to 2.29.3, NCCL's kernel
// for that gives each 16 KiB a thread block, rounds their shares down, and so may miss the last
// elements. It misses none if the size is a multiple of 16 KiB, or less than that.
ncclResult_t reduce_alone(const Call& call, ncclDataType_t type, ncclRedOp_t op, const Target& to) {
  const auto reduce_part = [&](std::size_t first, std::size_t count) {
    if (count == 0) return ncclSuccess;
    return checked(ncclAllReduce(call.input().slice(first, count).data(),
                                 call.output().slice(first, count).data(), count, type, op, to.comm,
                                 to.stream),
                   "ncclAllReduce");
  };
  const std::size_t count = call.input().count();
  if (call.raw().scale == 0) {
    // The sum of one input is a plain copy, but NCCL's average goes through that kernel.
    op = ncclSum;
    return reduce_part(0, count);
  }
  const std::size_t tail = count % (16384 / size_of(call.input().type()));
  reduce_part(0, count - tail);
  return reduce_part(count - tail, tail);
}

void reduce_blocks(const Call& call, ncclDataType_t type, ncclRedOp_t op, const Target& to) {
  std::size_t first = 0;
  for (int root = 0; root < to.size; first += call.input_count(root++)) {
    const ConstBuffer block = call.input().slice(first, call.input_count(root));
    if (block.count() == 0) continue;
    void* result = root == to.rank ? call.output().data() : nullptr;
    check(ncclReduce(block.data(), result, block.count(), type, op, root, to.comm, to.stream),
          "ncclReduce");
  }
}

ncclResult_t reduce_with(const Call& call, ncclRedOp_t op, const Target& to) {
  const cohort_buffer& in = call.raw().input;
  const cohort_buffer& out = call.raw().output;
  const ncclDataType_t type = *type_of(static_cast<DataType>(in.type));
  if (to.size == 1) return reduce_alone(call, type, op, to);
  switch (call.raw().operation) {
    case COHORT_ALL_REDUCE:
      return checked(ncclAllReduce(in.data, out.data, in.count, type, op, to.comm, to.stream),
                     "ncclAllReduce");
    case COHORT_REDUCE:
      return checked(
          ncclReduce(in.data, out.data, in.count, type, op, call.root(), to.comm, to.stream),
          "ncclReduce");
    case COHORT_REDUCE_SCATTER:
      return checked(ncclReduceScatter(in.data, out.data, out.count, type, op, to.comm, to.stream),
                     "ncclReduceScatter");
    default:
      reduce_blocks(call, type, op, to);
      return ncclSuccess;
  }
}

// NCCL copies an operator into each call, so it may be destroyed before the NCCL group ends.
ncclResult_t issue_reduction(const Call& call, const Target& to) {
  if (call.raw().scale == 0) return reduce_with(call, *op_of(call.op()), to);
  const ncclRedOp_t op = scaled_sum(call.raw().scale, call.input().type(), to.comm);
  reduce_with(call, op, to);
  return checked(ncclRedOpDestroy(op, to.comm), "ncclRedOpDestroy");
}

// The sender and the receiver both know a block's size, so both skip an empty block.
void send_block(ConstBuffer block, int peer, const Target& to) {
  if (block.count() == 0) return;
  check(ncclSend(block.data(), block.count(), ncclUint8, peer, to.comm, to.stream), "ncclSend");
}

void recv_block(Buffer block, int peer, const Target& to) {
  if (block.count() == 0) return;
  check(ncclRecv(block.data(), block.count(), ncclUint8, peer, to.comm, to.stream), "ncclRecv");
}

void copy_own_block(ConstBuffer in, Buffer out, const Target& to) {
  if (in.data() == out.data()) return;
  send_block(in, to.rank, to);
  recv_block(out, to.rank, to);
}

void broadcast_blocks(const Call& call, const Target& to) {
  std::size_t first = 0;
  for (int root = 0; root < to.size; first += call.output_count(root++)) {
    const Buffer block = call.output().slice(first, call.output_count(root));
    if (block.count() == 0) continue;
    const void* source = root == to.rank ? call.input().data() : block.data();
    check(ncclBroadcast(source, block.data(), block.count(), ncclUint8, root, to.comm, to.stream),
          "ncclBroadcast");
  }
}

void gather_blocks(const Call& call, const Target& to) {
  if (to.rank != call.root()) return send_block(call.input(), call.root(), to);
  std::size_t first = 0;
  for (int peer = 0; peer < to.size; first += call.output_count(peer++)) {
    const Buffer block = call.output().slice(first, call.output_count(peer));
    if (peer == to.rank) {
      copy_own_block(call.input(), block, to);
    } else {
      recv_block(block, peer, to);
    }
  }
}

void scatter_blocks(const Call& call, const Target& to) {
  if (to.rank != call.root()) return recv_block(call.output(), call.root(), to);
  std::size_t first = 0;
  for (int peer = 0; peer < to.size; first += call.input_count(peer++)) {
    const ConstBuffer block = call.input().slice(first, call.input_count(peer));
    if (peer == to.rank) {
      copy_own_block(block, call.output(), to);
    } else {
      send_block(block, peer, to);
    }
  }
}

void exchange_blocks(const Call& call, const Target& to) {
  std::size_t sent = 0;
  std::size_t received = 0;
  for (int peer = 0; peer < to.size; ++peer) {
    send_block(call.input().slice(sent, call.input_count(peer)), peer, to);
    recv_block(call.output().slice(received, call.output_count(peer)), peer, to);
    sent += call.input_count(peer);
    received += call.output_count(peer);
  }
}

void issue_in_group(const Call& call, const Target& to) {
  switch (call.raw().operation) {
    case COHORT_ALL_GATHER_V:
      return broadcast_blocks(call, to);
    case COHORT_GATHER:
    case COHORT_GATHER_V:
      return gather_blocks(call, to);
    case COHORT_SCATTER:
    case COHORT_SCATTER_V:
      return scatter_blocks(call, to);
    case COHORT_ALL_TO_ALL:
    case COHORT_ALL_TO_ALL_V:
      return exchange_blocks(call, to);
    case COHORT_SEND:
      return send_block(call.input(), call.destination(), to);
    case COHORT_RECV:
      return recv_block(call.output(), call.source(), to);
    default:
      throw std::logic_error("NCCL lacks this operation");
  }
}

}  // namespace

bool has_reduction(DataType type, Op op) { return type_of(type) && op_of(op); }

bool is_one_nccl_call(const Call& call) {
  switch (call.raw().operation) {
    case COHORT_ALL_REDUCE:
    case COHORT_REDUCE:
    case COHORT_REDUCE_SCATTER:
      return call.raw().scale == 0;
    case COHORT_BROADCAST:
    case COHORT_ALL_GATHER:
      return true;
    default:
      return false;
  }
}

ncclResult_t issue(const Call& call, const Target& target) {
  const cohort_buffer& in = call.raw().input;
  const cohort_buffer& out = call.raw().output;
  switch (call.raw().operation) {
    case COHORT_ALL_REDUCE:
    case COHORT_REDUCE:
    case COHORT_REDUCE_SCATTER:
    case COHORT_REDUCE_SCATTER_V:
      return issue_reduction(call, target);
    case COHORT_BROADCAST:
      return checked(ncclBroadcast(out.data, out.data, out.count, ncclUint8, call.root(),
                                   target.comm, target.stream),
                     "ncclBroadcast");
    case COHORT_ALL_GATHER:
      return checked(
          ncclAllGather(in.data, out.data, in.count, ncclUint8, target.comm, target.stream),
          "ncclAllGather");
    default:
      issue_in_group(call, target);
      return ncclSuccess;
  }
}

void connect_both_ways(int peer, const Target& target) {
  check(ncclSend(nullptr, 0, ncclUint8, peer, target.comm, target.stream), "ncclSend");
  check(ncclRecv(nullptr, 0, ncclUint8, peer, target.comm, target.stream), "ncclRecv");
}

}  // namespace cohort::nccl
