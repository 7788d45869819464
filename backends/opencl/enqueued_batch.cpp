// Enqueues the commands that lend a batch's buffers to the host.
#include "backends/opencl/enqueued_batch.hpp"

#include <algorithm>
#include <utility>

namespace cohort::opencl {
namespace {

struct Region {
  std::byte* begin;
  std::byte* end;
  cl_map_flags access;
};

// OpenCL forbids overlapping maps if one is for writing, so buffers that overlap become one region.
// Buffers that only touch stay apart, since they may be different allocations.
std::vector<Region> regions_of(const std::vector<SavedCall>& calls) {
  std::vector<Region> buffers;
  const auto add = [&](ConstBuffer buffer, cl_map_flags access) {
    auto* const begin = static_cast<std::byte*>(const_cast<void*>(buffer.data()));
    if (buffer.count() != 0) buffers.push_back({begin, begin + buffer.size_bytes(), access});
  };
  for (const SavedCall& call : calls) {
    add(call.input, CL_MAP_READ);
    add(call.output, CL_MAP_WRITE);
  }
  std::ranges::sort(buffers, {}, &Region::begin);
  std::vector<Region> regions;
  for (const Region& buffer : buffers) {
    if (regions.empty() || buffer.begin >= regions.back().end) {
      regions.push_back(buffer);
    } else {
      regions.back().end = std::max(regions.back().end, buffer.end);
      regions.back().access |= buffer.access;
    }
  }
  return regions;
}

}  // namespace

EnqueuedBatch::EnqueuedBatch(std::vector<SavedCall> calls, const Members& members,
                             DeviceContext& context, cl_command_queue queue)
    : calls_(std::move(calls)), members_(members) {
  cl_int code = CL_SUCCESS;
  cl_event user_event = clCreateUserEvent(context.handle(), &code);
  check(code, "clCreateUserEvent");
  released_ = {user_event, Release{}};
  try {
    enqueue(context, queue);
  } catch (...) {
    release(false);
    throw;
  }
}

void EnqueuedBatch::enqueue(DeviceContext& context, cl_command_queue queue) {
  const std::vector<Region> regions = regions_of(calls_);
  for (const auto& [begin, end, access] : regions) {
    check(clEnqueueSVMMap(queue, CL_FALSE, access, begin, end - begin, 0, nullptr, nullptr),
          "clEnqueueSVMMap");
  }
  ready_ = mark(queue);
  barrier_ = order_after(released_, queue);
  for (const Region& region : regions)
    check(clEnqueueSVMUnmap(queue, region.begin, 0, nullptr, nullptr), "clEnqueueSVMUnmap");
  done_ = context.mark_use(queue);
}

// A batch that has failed completes its event too. What an error status does to the later commands
// is up to the driver: it may make the context unusable, and it can crash PoCL 3.1.
void EnqueuedBatch::release(bool has_succeeded) noexcept {
  has_succeeded_ = has_succeeded;
  clSetUserEventStatus(released_.get(), CL_COMPLETE);
}

}  // namespace cohort::opencl
