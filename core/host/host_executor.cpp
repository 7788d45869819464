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

void HostExecutor::move(const Request& request, std::size_t block, std::int64_t timeout_ns) {
  check_.begin(nullptr, nullptr, timeout_ns);
  movement_.run(request, block);
}

void HostExecutor::free_scratch() {
  for (Scratch* scratch : {&scratch_, &widened_, &gathered_}) *scratch = {};
  check_.free_scratch();
  movement_.free_scratch();
  owners_.free_scratch();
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
  if (try_partial_result(request, in, out, reduction)) return;

  const int blocks_before = request.traits().splits_input ? transport_.topology().rank : 0;
  const std::size_t first =
      request.traits().is_uneven
          ? std::reduce(request.in_counts.begin(), request.in_counts.begin() + blocks_before)
          : request.block * blocks_before;
  all_reduce_keeping(in, first, out, reduction);
}

// For any type but bool and byte.
void HostExecutor::all_reduce(const ConstBuffer& in, const Buffer& out, Op op) {
  // Among up to three ranks, the eager round moves no more than any all_reduce must.
  const bool is_small =
      check_.suits_eager_round(in.size_bytes()) ||
      (check_.fits_eager_round(in.size_bytes()) && transport_.topology().size() <= 3);
  const bool is_native = !is_small && transport_.capabilities().reduces(in.type(), op);
  if (is_native) return reduce_in_chunks(Operation::all_reduce, in, out, op, 0);
  const bool is_float16_average = op == Op::avg && in.type() == DataType::float16;
  const bool lacks_operator = !is_small && !native_operator(Operation::all_reduce, in.type(), op);
  if ((is_float16_average || lacks_operator) && suits_owners(in.size_bytes()))
    return reduce_by_owners({Operation::all_reduce, {}, in, out, op});
  if (is_float16_average) return average_as_float32(in, out);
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

// Whether a reduction that the backend lacks is best derived from exchanges.
bool HostExecutor::suits_owners(std::size_t bytes) const {
  return transport_.capabilities().has(COHORT_EXCHANGE) &&
         bytes > small_call_bytes(transport_.topology().size());
}

void HostExecutor::reduce_by_owners(const Request& request) {
  check_.compare_now();
  const auto combine = [op = request.reduction.op](auto operands, const Buffer& result) {
    kernels().reduce(std::array{result.data()}, operands, result.count(), result.type(), op);
  };
  owners_.run(request, check_.timeout_ns(), combine);
}

// The operator with which the backend can run the call, if there is one. It is a sum for an average
// that core must divide.
std::optional<Op> HostExecutor::native_operator(Operation operation, DataType type, Op op) const {
  const Capabilities& backend = transport_.capabilities();
  if (op == Op::avg && !backend.reduces(type, op) && type != DataType::float16) op = Op::sum;
  return backend.has(operation) && backend.reduces(type, op) ? std::optional(op) : std::nullopt;
}

// For reduce and the reduce_scatters, in which not every rank gets the whole result. Returns false,
// having done nothing, if the call is small or the backend offers nothing better than all_reduce.
bool HostExecutor::try_partial_result(const Request& request, const ConstBuffer& in,
                                      const Buffer& out, const Reduction& reduction) {
  if (check_.suits_eager_round(in.size_bytes())) return false;
  if (!native_operator(request.operation, in.type(), reduction.op) &&
      !suits_owners(in.size_bytes())) {
    return false;
  }
  const Request converted{.operation = request.operation,
                          .options = request.options,
                          .in = in,
                          .out = out,
                          .reduction = reduction,
                          .root = request.root,
                          .in_counts = request.in_counts,
                          .block = request.block};
  const bool is_too_large =
      request.traits().splits_input && in.size_bytes() > transport_.capabilities().max_bytes;
  if (reduction.prescale != 1 || is_too_large) {
    reduce_partially_in_scratch(converted);
  } else {
    reduce_partially(converted);
  }
  return true;
}

// It ignores the prescale. A reduce_scatter's input must not be too large for the backend.
void HostExecutor::reduce_partially(const Request& request) {
  const auto op = native_operator(request.operation, request.in.type(), request.reduction.op);
  if (!op) {
    reduce_by_owners(request);
  } else if (request.operation == Operation::reduce) {
    reduce_in_chunks(Operation::reduce, request.in, request.out, *op, request.root);
  } else {
    cohort_call call = make_call(request.operation, request.in, request.out, request.block);
    call.op = static_cast<int>(*op);
    call.input_counts = request.in_counts.empty() ? nullptr : request.in_counts.data();
    transport_.submit(check_.prepare(call));
  }
  if (op && *op != request.reduction.op)
    kernels().divide(request.out, transport_.topology().size());
  scale(request.out, request.out, request.reduction.postscale);
}

// The same for any input. It is scaled into scratch memory a chunk at a time, since a call may
// write nothing but its output.
void HostExecutor::reduce_partially_in_scratch(const Request& request) {
  const bool splits = request.traits().splits_input;
  const int blocks = splits ? transport_.topology().size() : 1;
  const int own_block = splits ? transport_.topology().rank : 0;
  const DataType type = request.in.type();
  const std::size_t limit =
      std::min<std::size_t>(scratch_limit, transport_.capabilities().max_bytes) / size_of(type);
  std::vector<std::size_t>& counts = scaled_counts_;
  counts.assign(blocks, request.block);
  BlockChunks& chunks = scaled_chunks_;
  chunks.cut_anew(request.in_counts.empty() ? Counts(counts) : request.in_counts, limit);
  Request part = request;
  if (request.traits().is_uneven) part.in_counts = counts;
  for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    for (int block = 0; block < blocks; ++block) counts[block] = chunks.count(chunk, block);
    part.block = std::ranges::max(counts);
    if (part.block == 0) break;
    const Buffer scaled = scratch_.get(std::reduce(counts.begin(), counts.end()), type);
    std::size_t offset = 0;
    for (int block = 0; block < blocks; offset += counts[block++]) {
      scale(chunks.in_whole(request.in, chunk, block), scaled.slice(offset, counts[block]),
            request.reduction.prescale);
    }
    part.in = scaled;
    if (request.out.count() != 0) part.out = chunks.in_block(request.out, chunk, own_block);
    reduce_partially(part);
  }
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
