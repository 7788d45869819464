#include "host/reductions.hpp"

#include <array>
#include <numeric>

#include "kernels/kernels.hpp"

namespace cohort::detail {
namespace {

// In a list, a buffer this large is not worth copying to save a call.
constexpr std::size_t fusion_limit = 64 << 10;
constexpr std::size_t staging_bytes = 512 << 10;

ConstBuffer retyped(const ConstBuffer& buffer, DataType type) {
  return {buffer.data(), buffer.count(), type};
}
Buffer retyped(const Buffer& buffer, DataType type) {
  return {buffer.data(), buffer.count(), type};
}

void scale(const ConstBuffer& in, const Buffer& out, double factor) {
  if (factor == 1 || in.count() == 0) return copy(in, out);
  kernels().scale(in, out, factor);
}

}  // namespace

std::pair<DataType, Op> lowered(DataType type, Op op) {
  if (type != DataType::boolean) return {type, op};
  const bool any = op == Op::sum || op == Op::max || op == Op::bit_or;
  return {DataType::uint8, op == Op::bit_xor ? op : any ? Op::max : Op::min};
}

void Reductions::run(const Request& request) {
  if (request.signature.count == 0) return;
  if (request.operation == Operation::all_reduce && request.purpose != Purpose::list &&
      request.in.type() != DataType::boolean) {
    return all_reduce_scaled(request.in, request.out, request.reduction);
  }
  const auto [type, op] = lowered(request.in.type(), request.reduction.op);
  const Reduction reduction{op, request.reduction.prescale, request.reduction.postscale};
  if (request.purpose == Purpose::list) return all_reduce_list(request.list, type, reduction);

  const ConstBuffer in = retyped(request.in, type);
  const Buffer out = retyped(request.out, type);
  if (request.operation == Operation::all_reduce) return all_reduce_scaled(in, out, reduction);
  if (try_native(request, in, out, reduction)) return;

  std::size_t first = 0;
  if (request.operation == Operation::reduce_scatter) first = request.block * wire_.rank();
  if (request.operation == Operation::reduce_scatter_v) {
    first =
        std::accumulate(request.in_counts.begin(), request.in_counts.begin() + wire_.rank(), first);
  }
  all_reduce_keeping(in, first, out, reduction);
}

void Reductions::all_reduce(const ConstBuffer& in, const Buffer& out, Op op) {
  const bool is_small = wire_.fits_first_round(in.size_bytes());
  const bool is_native = !is_small && wire_.transport().reduces(in.type(), op);
  if (is_native) return in_pieces(COHORT_ALL_REDUCE, in, out, op, 0);
  if (op == Op::avg && in.type() == DataType::float16) return average_widened(in, out);
  if (op == Op::avg) {
    // Piece by piece, so that the division finds each one in the cache.
    const std::size_t piece =
        wire_.transport().capabilities().reduce_piece_bytes / size_of(in.type());
    for (std::size_t first = 0; first < in.count(); first += piece) {
      all_reduce(clip(in, first, piece), clip(out, first, piece), Op::sum);
      kernels().divide(clip(out, first, piece), wire_.size());
    }
  } else if (is_small) {
    const Buffer payload = wire_.round_payload(in.count(), in.type());
    copy(in, payload);
    wire_.combine(payload, op);
    copy(payload, out);
  } else {
    all_reduce_gathered(in, out, op);
  }
}

void Reductions::all_reduce_scaled(const ConstBuffer& in, const Buffer& out,
                                   const Reduction& reduction) {
  if (reduction.prescale != 1) {
    wire_.agree();
    scale(in, out, reduction.prescale);
  }
  all_reduce(reduction.prescale != 1 ? out : in, out, reduction.op);
  if (reduction.postscale != 1) scale(out, out, reduction.postscale);
}

void Reductions::in_pieces(int operation, const ConstBuffer& in, const Buffer& out, Op op,
                           int root) {
  const std::size_t piece =
      wire_.transport().capabilities().reduce_piece_bytes >> std::countr_zero(size_of(in.type()));
  for (std::size_t first = 0; first < in.count(); first += piece) {
    const ConstBuffer part = clip(in, first, piece);
    cohort_call call = make_call(operation, part, clip(out, first, piece), part.count());
    call.op = static_cast<int>(op);
    call.root = root;
    wire_.submit(call);
  }
}

// A float16 sum overflows long before its average does.
void Reductions::average_widened(const ConstBuffer& in, const Buffer& out) {
  constexpr std::size_t piece = scratch_limit / sizeof(float);
  for (std::size_t first = 0; first < in.count(); first += piece) {
    const ConstBuffer part = clip(in, first, piece);
    const Buffer wide = widened_.get(part.count(), DataType::float32);
    kernels().convert(part, wide);
    all_reduce(wide, wide, Op::avg);
    kernels().convert(wide, clip(out, first, piece));
  }
}

void Reductions::all_reduce_gathered(const ConstBuffer& in, const Buffer& out, Op op) {
  const std::size_t piece = wire_.gather_piece_bytes() / size_of(in.type());
  operands_.resize(wire_.size());
  for (std::size_t first = 0; first < in.count(); first += piece) {
    const ConstBuffer part = clip(in, first, piece);
    const Buffer all = gathered_.get(part.count() * operands_.size(), in.type());
    cohort_call call =
        make_call(COHORT_ALL_GATHER, as_bytes(part), as_bytes(all), part.size_bytes());
    wire_.submit(call);
    for (std::size_t rank = 0; rank < operands_.size(); ++rank) {
      operands_[rank] = all.slice(rank * part.count(), 0).data();
    }
    const std::array outputs{out.slice(first, 0).data()};
    kernels().reduce(outputs, operands_, part.count(), in.type(), op);
  }
}

void Reductions::all_reduce_list(std::span<const Buffer> buffers, DataType type,
                                 const Reduction& reduction) {
  const auto is_fused = [](const Buffer& buffer) { return buffer.size_bytes() < fusion_limit; };
  while (!buffers.empty()) {
    // The next batch: the small buffers that fit the staging area, and the large ones among them.
    std::size_t length = 0;
    std::size_t count = 0;
    for (; length < buffers.size(); ++length) {
      if (!is_fused(buffers[length])) continue;
      if ((count + buffers[length].count()) * size_of(type) > staging_bytes) break;
      count += buffers[length].count();
    }
    const Buffer fused = staged_.get(count, type);
    std::size_t at = 0;
    for (const Buffer& buffer : buffers.first(length)) {
      if (is_fused(buffer)) copy(buffer, fused.slice(std::exchange(at, at + buffer.count()), 0));
    }
    if (count != 0) all_reduce_scaled(fused, fused, reduction);
    at = 0;
    for (const Buffer& buffer : buffers.first(length)) {
      if (is_fused(buffer)) {
        copy(fused.slice(std::exchange(at, at + buffer.count()), buffer.count()), buffer);
      } else {
        all_reduce_scaled(retyped(buffer, type), retyped(buffer, type), reduction);
      }
    }
    buffers = buffers.subspan(length);
  }
}

// For reduce and the reduce_scatters.
bool Reductions::try_native(const Request& request, const ConstBuffer& in, const Buffer& out,
                            const Reduction& reduction) {
  const Transport& transport = wire_.transport();
  const bool sums_first = reduction.op == Op::avg && !transport.reduces(in.type(), Op::avg) &&
                          in.type() != DataType::float16;
  const Op op = sums_first ? Op::sum : reduction.op;
  if (!transport.has(request.operation) || !transport.reduces(in.type(), op) ||
      reduction.prescale != 1 || wire_.fits_first_round(in.size_bytes())) {
    return false;
  }
  if (request.operation == Operation::reduce) {
    in_pieces(COHORT_REDUCE, in, out, op, request.root);
  } else if (in.size_bytes() <= transport.capabilities().max_bytes) {
    cohort_call call = make_call(static_cast<int>(request.operation), in, out, request.block);
    call.op = static_cast<int>(op);
    call.input_counts = request.in_counts.empty() ? nullptr : request.in_counts.data();
    wire_.submit(call);
  } else {
    return false;
  }
  if (sums_first) kernels().divide(out, wire_.size());
  scale(out, out, reduction.postscale);
  return true;
}

// Reduces all of `in` through the staging area, and keeps the elements from `first` on in `out`.
void Reductions::all_reduce_keeping(const ConstBuffer& in, std::size_t first, const Buffer& out,
                                    const Reduction& reduction) {
  const std::size_t piece = scratch_limit / size_of(in.type());
  for (std::size_t at = 0; at < in.count(); at += piece) {
    const ConstBuffer part = clip(in, at, piece);
    const Buffer result = staged_.get(part.count(), in.type());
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
