#include "device/direct.hpp"

#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "device/gpu.hpp"

namespace cohort::detail {
namespace {

// A reduction as the backend gets it.
struct DeviceReduction {
  DataType type = DataType::byte;
  Op op = Op::sum;
  double scale = 0;  // 0 for none.
};

// Outside this range the factor would lose its digits, or all of its value.
bool is_normal_in(DataType type, double factor) {
  if (type == DataType::float64) return std::isnormal(factor);
  const double size = std::abs(factor);
  if (type == DataType::float16) return size >= 0x1p-14 && size <= 0x1p15;
  return size >= std::numeric_limits<float>::min() && size <= 0x1p127;
}

std::optional<DeviceReduction> device_reduction(const Capabilities& backend, int ranks,
                                                const Request& request) {
  const auto [type, op] = backend_reduction(request.in.type(), request.reduction.op);
  DeviceReduction result{type, op, 0};
  if (request.reduction.prescale != 1 || request.reduction.postscale != 1) {
    const int divisor = op == Op::avg ? ranks : 1;
    result = {type, Op::sum, request.reduction.prescale * request.reduction.postscale / divisor};
    if (!backend.has(COHORT_SCALES_SUMS) || op > Op::avg || !is_normal_in(type, result.scale)) {
      return std::nullopt;
    }
  }
  return backend.reduces(type, result.op) ? std::optional(result) : std::nullopt;
}

const std::uint64_t* scaled_counts(Counts counts, std::size_t factor,
                                   std::vector<std::uint64_t>& result) {
  result.clear();
  for (const std::size_t count : counts) result.push_back(count * factor);
  return counts.empty() ? nullptr : result.data();
}

}  // namespace

bool can_submit_directly(const Capabilities& backend, int ranks, const Request& request) {
  const OperationTraits& traits = request.traits();
  if (!backend.has(COHORT_TAKES_CUDA_MEMORY) || !backend.has(request.operation)) return false;
  if (traits.reduces && !device_reduction(backend, ranks, request)) return false;
  const std::uint64_t limit = backend.max_bytes;
  if (limit == Capabilities::no_limit) return true;
  // In all_to_all_v, no rank knows the others' sizes without asking them.
  if (request.operation == Operation::all_to_all_v && backend.has(COHORT_STREAM_ORDERED))
    return false;
  const int blocks = traits.splits_input || traits.splits_output ? ranks : 1;
  return request.block <= limit / size_of(request.in.type()) / blocks;
}

bool needs_root_copy(const Request& request) {
  return request.operation == Operation::broadcast && request.in.count() != 0 &&
         request.in.data() != request.out.data();
}

void enqueue_root_copy(const Request& request, void* stream) {
  Gpu(request.in.device().index)
      .copy(request.out.data(), request.in.data(), request.in.size_bytes(), stream);
}

void* submit_directly(const BackendInstance& instance, const Request& request, void* stream,
                      std::int64_t timeout_ns) {
  const Capabilities& backend = instance.capabilities();
  const Operation operation = request.operation;
  const DeviceReduction form = request.traits().reduces
                                   ? *device_reduction(backend, instance.topology().size(), request)
                                   : DeviceReduction{};
  const std::size_t factor = size_of(request.in.type()) / size_of(form.type);
  const auto view = [&](ConstBuffer buffer) {
    return Buffer(const_cast<void*>(buffer.data()), buffer.count() * factor, form.type,
                  buffer.device());
  };
  void* handle = nullptr;
  const auto submit = [&](ConstBuffer in, ConstBuffer out, std::size_t block, bool is_last) {
    thread_local std::vector<std::uint64_t> in_counts;
    thread_local std::vector<std::uint64_t> out_counts;
    cohort_call call = make_call(operation, view(in), view(out), block * factor);
    call.op = static_cast<int>(form.op);
    call.scale = form.scale;
    if (request.traits().is_collective) {
      call.root = std::max(request.root, 0);
    } else {
      (operation == Operation::send ? call.destination : call.source) = request.peer();
      call.block_count = backend.transfer_chunk_bytes();
    }
    call.input_counts = scaled_counts(request.in_counts, factor, in_counts);
    call.output_counts = scaled_counts(request.out_counts, factor, out_counts);
    call.stream = stream;
    call.timeout_ns = timeout_ns;
    // The handle of a list's last buffer covers the earlier ones, which are on the same stream.
    if (is_last && backend.has(COHORT_STREAM_ORDERED)) {
      handle = instance.enqueue(call);
    } else {
      instance.submit(call);
    }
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
