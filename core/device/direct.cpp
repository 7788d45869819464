#include "device/direct.hpp"

#include <bit>
#include <cmath>
#include <limits>
#include <list>
#include <optional>
#include <vector>

#include "cohort/detail/per_thread.hpp"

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

// The call for one pair of a request's buffers, without the counts of an uneven operation.
cohort_call call_for(const BackendInstance& instance, const Request& request, ConstBuffer in,
                     ConstBuffer out, std::size_t block) {
  const Capabilities& backend = instance.capabilities();
  const DeviceReduction form = request.traits().reduces
                                   ? *device_reduction(backend, instance.topology().size(), request)
                                   : DeviceReduction{};
  const std::size_t factor = size_of(in.type()) >> std::countr_zero(size_of(form.type));
  const auto view = [&](ConstBuffer buffer) {
    return Buffer(const_cast<void*>(buffer.data()), buffer.count() * factor, form.type,
                  buffer.device());
  };
  cohort_call call = make_call(request.operation, view(in), view(out), block * factor);
  call.op = static_cast<int>(form.op);
  call.scale = form.scale;
  if (request.traits().is_collective) {
    call.root = std::max(request.root, 0);
  } else {
    (request.operation == Operation::send ? call.destination : call.source) = request.peer();
    // In a batch, a send's later chunks could wait for a receive's earlier ones.
    if (!backend.takes_batches()) call.block_count = backend.transfer_chunk_bytes();
  }
  return call;
}

cohort_call call_for(const BackendInstance& instance, const Request& request) {
  const bool is_in_place = request.operation == Operation::broadcast;
  return call_for(instance, request, is_in_place ? request.out : request.in, request.out,
                  request.block);
}

bool is_empty(const Request& request) { return request.block == 0 && request.out.count() == 0; }

void* submit_one(const BackendInstance& instance, const cohort_call& call, bool wants_handle) {
  if (wants_handle) return instance.enqueue(call);
  instance.submit(call);
  return nullptr;
}

// Requests as the plugin table's calls. Reusing it allocates nothing.
class CallList {
 public:
  void clear() {
    calls.clear();
    pointers.clear();
    spare_counts_.splice(spare_counts_.begin(), counts_);
  }

  void add(const BackendInstance& instance, const Request& request) {
    if (request.purpose == Purpose::list) {
      for (const Buffer& buffer : request.list) {
        if (buffer.count() != 0)
          calls.push_back(call_for(instance, request, buffer, buffer, buffer.count()));
      }
    } else if (!is_empty(request)) {
      cohort_call& call = calls.emplace_back(call_for(instance, request));
      const std::size_t factor =
          size_of(request.in.type()) / size_of(static_cast<DataType>(call.input.type));
      call.input_counts = keep_scaled(request.in_counts, factor);
      call.output_counts = keep_scaled(request.out_counts, factor);
    }
  }

  std::vector<cohort_call> calls;
  std::vector<const cohort_call*> pointers;

 private:
  const std::uint64_t* keep_scaled(Counts counts, std::size_t factor) {
    if (counts.empty()) return nullptr;
    if (spare_counts_.empty()) spare_counts_.emplace_back();
    counts_.splice(counts_.begin(), spare_counts_, spare_counts_.begin());
    std::vector<std::uint64_t>& scaled = counts_.front();
    scaled.clear();
    for (const std::size_t count : counts) scaled.push_back(count * factor);
    return scaled.data();
  }

  std::list<std::vector<std::uint64_t>> counts_;
  std::list<std::vector<std::uint64_t>> spare_counts_;
};

}  // namespace

bool can_submit_directly(const Capabilities& backend, int ranks, const Request& request) {
  const OperationTraits& traits = request.traits();
  if (!backend.has(COHORT_TAKES_DEVICE_MEMORY) || !backend.has(request.operation)) return false;
  if (!traits.is_collective && backend.support(request.operation) != Support::native) return false;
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

void enqueue_root_copy(const DeviceRuntime& runtime, const Request& request, void* stream) {
  runtime.copy_on_device(request.out.data(), request.in.data(), request.in.size_bytes(), stream);
}

void* submit_directly(const BackendInstance& instance, std::span<const Request* const> requests,
                      void* stream, std::int64_t timeout_ns, bool wants_handle) {
  // The commonest call needs no list.
  if (const Request& first = *requests.front();
      requests.size() == 1 && first.purpose != Purpose::list && !first.traits().is_uneven) {
    if (is_empty(first)) return nullptr;
    cohort_call call = call_for(instance, first);
    call.stream = stream;
    call.timeout_ns = timeout_ns;
    return submit_one(instance, call, wants_handle);
  }

  auto& list = per_thread<CallList>();
  list.clear();
  for (const Request* request : requests) list.add(instance, *request);
  for (cohort_call& call : list.calls) {
    call.stream = stream;
    call.timeout_ns = timeout_ns;
    list.pointers.push_back(&call);
  }
  // The handle of the last submission covers the earlier ones, which are on the same stream.
  const std::size_t step = instance.capabilities().takes_batches() ? COHORT_BATCH_LIMIT : 1;
  void* handle = nullptr;
  for (std::span<const cohort_call* const> left = list.pointers; !left.empty();) {
    const auto part = left.first(std::min(step, left.size()));
    left = left.subspan(part.size());
    const bool takes_handle = wants_handle && left.empty();
    if (part.size() > 1) {
      instance.submit_batch(part, takes_handle ? &handle : nullptr);
    } else {
      handle = submit_one(instance, *part.front(), takes_handle);
    }
  }
  return handle;
}

}  // namespace cohort::detail
