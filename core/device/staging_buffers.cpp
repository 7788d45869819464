#include "device/staging_buffers.hpp"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "device/polling.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {
namespace {

struct StagingPool {
  std::mutex mutex;
  std::list<StagingBuffers> spare;
};

StagingPool& staging_pool() {
  static auto* const pool = new StagingPool;
  return *pool;
}

bool is_idle(const StagingBuffers& buffers) {
  if (!buffers.was_interrupted) return true;
  buffers.runtime.record(buffers.event(0), buffers.stream.get());
  const Deadline give_up = deadline_in(std::chrono::milliseconds(10));
  while (!buffers.runtime.has_passed(buffers.event(0))) {
    if (Clock::now() > give_up) return false;
  }
  return true;
}

}  // namespace

void StagingBuffers::copy_through(ConstBuffer from, Buffer to, const FailureLatch& failure) const {
  const bool is_to_host = to.device() == Device{};
  for (std::size_t first = 0; first < from.count(); first += 2 * staging_chunk_bytes) {
    const std::size_t bytes = std::min(2 * staging_chunk_bytes, from.count() - first);
    const void* source = from.slice(first, bytes).data();
    void* target = to.slice(first, bytes).data();
    if (is_to_host) {
      runtime.copy_to_host(pinned.get(), source, bytes, stream.get());
    } else {
      std::memcpy(pinned.get(), source, bytes);
      runtime.copy_to_device(target, pinned.get(), bytes, stream.get());
    }
    runtime.record(event(0), stream.get());
    poll_until(failure, [&] { return runtime.has_passed(event(0)); });
    if (is_to_host) std::memcpy(target, pinned.get(), bytes);
  }
}

StagingLease::StagingLease(const DeviceRuntime& runtime) {
  {
    auto& [mutex, spare] = staging_pool();
    const std::lock_guard lock(mutex);
    const auto found = std::ranges::find_if(spare, [&](const StagingBuffers& buffers) {
      return buffers.runtime == runtime && is_idle(buffers);
    });
    if (found != spare.end()) held_.splice(held_.end(), spare, found);
  }
  if (held_.empty()) held_.emplace_back(runtime);
}

StagingLease::~StagingLease() {
  held_.front().was_interrupted = std::uncaught_exceptions() > exceptions_at_start_;
  auto& [mutex, spare] = staging_pool();
  const std::lock_guard lock(mutex);
  spare.splice(spare.begin(), held_);
}

}  // namespace cohort::detail
