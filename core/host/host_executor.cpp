#include "host/host_executor.hpp"

#include <fmt/format.h>

#include <array>
#include <numeric>

#include "call/description.hpp"
#include "call/packing.hpp"
#include "call/validation.hpp"
#include "host/plain_call.hpp"
#include "host/transfer.hpp"
#include "kernels/kernels.hpp"

namespace cohort::detail {
namespace {

void scale(const ConstBuffer& in, const Buffer& out, double factor) {
  if (factor == 1 || in.count() == 0) return copy(in, out);
  kernels().scale(in, out, factor);
}

}  // namespace

void HostExecutor::run(const Request& request, const Execution& execution) {
  if (!request.traits().is_collective) return run_transfer(transport_, request, execution);
  if (try_plain_call(transport_, request, execution)) return;
  check_.begin(execution.compares ? &request.signature : nullptr, request.options.stream,
               execution.timeout_ns);
  if (request.traits().reduces) {
    reduce(request);
  } else if (request.operation == Operation::barrier) {
    check_.barrier();
  } else {
    movement_.run(request, compare_counts(request));
  }
  // An empty call has sent nothing, but must still match.
  check_.compare_now();
}

DeviceWork::Ptr HostExecutor::copy_locally(Request& send, Request& recv) {
  copy(send.in, recv.out);
  return nullptr;
}

std::size_t HostExecutor::compare(const Request& request, const Execution& execution) {
  check_.begin(execution.compares ? &request.signature : nullptr, nullptr, execution.timeout_ns);
  const std::size_t block = compare_counts(request);
  check_.compare_now();
  return block;
}

void HostExecutor::free_scratch() {
  for (Scratch* scratch : {&scratch_, &widened_, &gathered_}) *scratch = {};
  movement_.free_scratch();
}

// Returns the largest block of any rank. In an all_to_all_v no rank knows all the counts, so the
// signature cannot cover them, and the ranks tell each other what they will send.
std::size_t HostExecutor::compare_counts(const Request& request) {
  if (request.operation != Operation::all_to_all_v) return request.block;
  const Topology& topology = transport_.topology();
  announced_counts_.resize(topology.size());
  Request counts{Operation::all_to_all, request.options, request.in_counts, announced_counts_};
  validate(counts, topology.rank, topology.size());
  movement_.run(counts, counts.block);
  for (int peer = 0; peer < topology.size(); ++peer) {
    if (announced_counts_[peer] == request.out_counts[peer]) continue;
    throw MismatchError(
        fmt::format("all_to_all_v #{} at {} differs between ranks: rank {} sends {} {} to rank {}, "
                    "which expects {}",
                    request.signature.sequence, name_call_site(request.options),
                    topology.members[peer], announced_counts_[peer], name_of(request.in.type()),
                    topology.members[topology.rank], request.out_counts[peer]),
        topology.members[peer]);
  }
  std::size_t largest = request.block;
  const Buffer block(&largest, 1);
  all_reduce(block, block, Op::max);
  return largest;
}

// Any of the operations that reduce. All of them can be derived from all_reduce.
void HostExecutor::reduce(const Request& request) {
  if (request.signature.count == 0) return;
  // The commonest call needs none of the conversions below.
  if (request.operation == Operation::all_reduce && request.purpose != Purpose::list &&
      request.in.type() != DataType::boolean) {
    return all_reduce_scaled(request.in, request.out, request.reduction);
  }
  Reduction reduction = request.reduction;
  DataType type{};
  std::tie(type, reduction.op) = backend_reduction(request.in.type(), reduction.op);
  if (request.purpose == Purpose::list) {
    return for_each_pack(request.list, transport_.capabilities().pack_limits(), scratch_,
                         PackCopies::both, [&](const Buffer& pack) {
                           all_reduce_scaled(view_as(pack, type), view_as(pack, type), reduction);
                         });
  }

  const ConstBuffer in = view_as(request.in, type);
  const Buffer out = view_as(request.out, type);
  if (request.operation == Operation::all_reduce) return all_reduce_scaled(in, out, reduction);
  if (try_native_partial_result(request, in, out, reduction)) return;

  const int blocks_before = request.traits().splits_input ? transport_.topology().rank : 0;
  const std::size_t first =
      request.traits().is_uneven
          ? std::reduce(request.in_counts.begin(), request.in_counts.begin() + blocks_before)
          : request.block * blocks_before;
  all_reduce_keeping(in, first, out, reduction);
}

// For any type but bool and byte.
void HostExecutor::all_reduce(const ConstBuffer& in, const Buffer& out, Op op) {
  const bool is_small = check_.fits_eager_round(in.size_bytes());
  const bool is_native = !is_small && transport_.capabilities().reduces(in.type(), op);
  if (is_native) return reduce_in_chunks(Operation::all_reduce, in, out, op, 0);
  if (op == Op::avg && in.type() == DataType::float16) return average_as_float32(in, out);
  if (op == Op::avg) {
    // Chunk by chunk, so that the division finds each one in the cache.
    const std::size_t chunk = transport_.capabilities().reduce_piece_bytes / size_of(in.type());
    for (std::size_t first = 0; first < in.count(); first += chunk) {
      all_reduce(clip(in, first, chunk), clip(out, first, chunk), Op::sum);
      kernels().divide(clip(out, first, chunk), transport_.topology().size());
    }
  } else if (is_small) {
    const Buffer payload = check_.eager_payload(in.count(), in.type());
    copy(in, payload);
    check_.run_eager_round(payload, op);
    copy(payload, out);
  } else {
    all_reduce_by_all_gather(in, out, op);
  }
}

void HostExecutor::all_reduce_scaled(const ConstBuffer& in, const Buffer& out,
                                     const Reduction& reduction) {
  if (reduction.prescale != 1) {
    check_.compare_now();
    scale(in, out, reduction.prescale);
  }
  all_reduce(reduction.prescale != 1 ? out : in, out, reduction.op);
  if (reduction.postscale != 1) scale(out, out, reduction.postscale);
}

void HostExecutor::reduce_in_chunks(Operation operation, const ConstBuffer& in, const Buffer& out,
                                    Op op, int root) {
  const std::size_t chunk =
      transport_.capabilities().reduce_piece_bytes >> std::countr_zero(size_of(in.type()));
  for (std::size_t first = 0; first < in.count(); first += chunk) {
    const ConstBuffer part = clip(in, first, chunk);
    cohort_call call = make_call(operation, part, clip(out, first, chunk), part.count());
    call.op = static_cast<int>(op);
    call.root = root;
    transport_.submit(check_.prepare(call));
  }
}

// A float16 sum overflows long before its average does.
void HostExecutor::average_as_float32(const ConstBuffer& in, const Buffer& out) {
  constexpr std::size_t chunk = scratch_limit / sizeof(float);
  for (std::size_t first = 0; first < in.count(); first += chunk) {
    const ConstBuffer part = clip(in, first, chunk);
    const Buffer wide = widened_.get(part.count(), DataType::float32);
    kernels().convert(part, wide);
    all_reduce(wide, wide, Op::avg);
    kernels().convert(wide, clip(out, first, chunk));
  }
}

void HostExecutor::all_reduce_by_all_gather(const ConstBuffer& in, const Buffer& out, Op op) {
  const std::size_t chunk = gather_chunk_bytes(transport_) / size_of(in.type());
  operands_.resize(transport_.topology().size());
  for (std::size_t first = 0; first < in.count(); first += chunk) {
    const ConstBuffer part = clip(in, first, chunk);
    const Buffer all = gathered_.get(part.count() * operands_.size(), in.type());
    cohort_call call =
        make_call(COHORT_ALL_GATHER, as_bytes(part), as_bytes(all), part.size_bytes());
    transport_.submit(check_.prepare(call));
    for (std::size_t rank = 0; rank < operands_.size(); ++rank) {
      operands_[rank] = all.slice(rank * part.count(), 0).data();
    }
    const std::array outputs{out.slice(first, 0).data()};
    kernels().reduce(outputs, operands_, part.count(), in.type(), op);
  }
}

// For reduce and the reduce_scatters. Returns false, having done nothing, if the backend cannot run
// the call, or the eager round is quicker.
bool HostExecutor::try_native_partial_result(const Request& request, const ConstBuffer& in,
                                             const Buffer& out, const Reduction& reduction) {
  const Capabilities& backend = transport_.capabilities();
  const bool sums_first = reduction.op == Op::avg && !backend.reduces(in.type(), Op::avg) &&
                          in.type() != DataType::float16;
  const Op op = sums_first ? Op::sum : reduction.op;
  if (!backend.has(request.operation) || !backend.reduces(in.type(), op) ||
      reduction.prescale != 1 || check_.fits_eager_round(in.size_bytes())) {
    return false;
  }
  if (request.operation == Operation::reduce) {
    reduce_in_chunks(Operation::reduce, in, out, op, request.root);
  } else if (in.size_bytes() <= backend.max_bytes) {
    cohort_call call = make_call(request.operation, in, out, request.block);
    call.op = static_cast<int>(op);
    call.input_counts = request.in_counts.empty() ? nullptr : request.in_counts.data();
    transport_.submit(check_.prepare(call));
  } else {
    return false;
  }
  if (sums_first) kernels().divide(out, transport_.topology().size());
  scale(out, out, reduction.postscale);
  return true;
}

// Reduces all of `in` in scratch memory, and keeps the elements from `first` on in `out`.
void HostExecutor::all_reduce_keeping(const ConstBuffer& in, std::size_t first, const Buffer& out,
                                      const Reduction& reduction) {
  const std::size_t chunk = scratch_limit / size_of(in.type());
  for (std::size_t at = 0; at < in.count(); at += chunk) {
    const ConstBuffer part = clip(in, at, chunk);
    const Buffer result = scratch_.get(part.count(), in.type());
    if (reduction.prescale != 1) scale(part, result, reduction.prescale);
    all_reduce(reduction.prescale != 1 ? result : part, result, reduction.op);
    const std::size_t from = std::max(at, first);
    const std::size_t to = std::min(at + part.count(), first + out.count());
    if (from < to) {
      scale(result.slice(from - at, to - from), out.slice(from - first, to - from),
            reduction.postscale);
    }
  }
}

}  // namespace cohort::detail
