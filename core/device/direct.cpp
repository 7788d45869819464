#include "device/direct.hpp"

#include <cmath>
#include <limits>

#include "device/gpu.hpp"
#include "host/reductions.hpp"

namespace cohort::detail {
namespace {

// A reduction as the backend gets it.
struct Lowered {
  DataType type;
  Op op;
  double scale;  // 0 for none.
};

// Outside this range the factor would lose its digits, or all of its value.
bool is_normal_in(DataType type, double factor) {
  if (type == DataType::float64) return std::isnormal(factor);
  const double size = std::abs(factor);
  if (type == DataType::float16) return size >= 0x1p-14 && size <= 0x1p15;
  return size >= std::numeric_limits<float>::min() && size <= 0x1p127;
}

std::optional<Lowered> lower(const Transport& transport, const Request& request) {
  const auto [type, op] = lowered(request.in.type(), request.reduction.op);
  Lowered result{type, op, 0};
  if (request.reduction.prescale != 1 || request.reduction.postscale != 1) {
    const int divisor = op == Op::avg ? transport.topology().size() : 1;
    result = {type, Op::sum, request.reduction.prescale * request.reduction.postscale / divisor};
    if (!transport.has(COHORT_SCALES_SUMS) || op > Op::avg || !is_normal_in(type, result.scale)) {
      return std::nullopt;
    }
  }
  return transport.reduces_on_device(type, result.op) ? std::optional(result) : std::nullopt;
}

const std::uint64_t* scaled(Counts counts, std::size_t factor, std::vector<std::uint64_t>& result) {
  result.clear();
  for (const std::size_t count : counts) result.push_back(count * factor);
  return counts.empty() ? nullptr : result.data();
}

}  // namespace

bool can_submit_directly(const Transport& transport, const Request& request) {
  if (!transport.has(COHORT_TAKES_CUDA_MEMORY) || !transport.has(request.operation)) return false;
  if (is_reduction(request.operation) && !lower(transport, request)) return false;
  const std::uint64_t limit = transport.capabilities().max_bytes;
  if (limit == Transport::no_limit) return true;
  // In all_to_all_v, no rank knows the others' sizes without asking them.
  if (request.operation == Operation::all_to_all_v && transport.has(COHORT_STREAM_ORDERED))
    return false;
  const bool is_whole =
      request.operation == Operation::all_reduce || request.operation == Operation::reduce ||
      request.operation == Operation::broadcast || request.operation >= Operation::send;
  return request.block <=
         limit / size_of(request.in.type()) / (is_whole ? 1 : transport.topology().size());
}

void copy_to_output(const Request& request, void* stream) {
  if (request.operation != Operation::broadcast || request.in.data() == request.out.data()) return;
  Gpu(request.in.device().index)
      .copy(request.out.data(), request.in.data(), request.in.size_bytes(), stream);
}

void* submit_directly(const Transport& transport, const Request& request, void* stream,
                      std::int64_t timeout_ns) {
  const Operation operation = request.operation;
  const Lowered form =
      is_reduction(operation) ? *lower(transport, request) : Lowered{DataType::byte, Op::sum, 0};
  const std::size_t factor = size_of(request.in.type()) / size_of(form.type);
  const auto view = [&](ConstBuffer buffer) {
    return Buffer(const_cast<void*>(buffer.data()), buffer.count() * factor, form.type,
                  buffer.device());
  };
  void* handle = nullptr;
  const auto submit = [&](ConstBuffer in, ConstBuffer out, std::size_t block, bool is_last) {
    thread_local std::vector<std::uint64_t> in_counts;
    thread_local std::vector<std::uint64_t> out_counts;
    cohort_call call = make_call(static_cast<int>(operation), view(in), view(out), block * factor);
    call.op = static_cast<int>(form.op);
    call.scale = form.scale;
    if (operation < Operation::send) {
      call.root = std::max(request.root, 0);
    } else {
      (operation == Operation::send ? call.destination : call.source) = request.root;
      call.block_count = message_piece(transport);
    }
    call.input_counts = scaled(request.in_counts, factor, in_counts);
    call.output_counts = scaled(request.out_counts, factor, out_counts);
    call.stream = stream;
    call.timeout_ns = timeout_ns;
    transport.submit_as_is(call,
                           is_last && transport.has(COHORT_STREAM_ORDERED) ? &handle : nullptr);
  };

  if (request.purpose == Purpose::list) {
    std::size_t left = request.block;
    for (const Buffer& buffer : request.list) {
      left -= buffer.count();
      if (buffer.count() != 0) submit(buffer, buffer, buffer.count(), left == 0);
    }
  } else if (request.block != 0 || request.out.count() != 0) {
    submit(operation == Operation::broadcast ? request.out : request.in, request.out, request.block,
           true);
  }
  return handle;
}

}  // namespace cohort::detail
