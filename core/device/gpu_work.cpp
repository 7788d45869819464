#include "device/gpu_work.hpp"

#include <algorithm>
#include <bit>

namespace cohort::detail {

void GpuWork::release() noexcept {
  backlog = nullptr;
  ends_at_event = false;
  const std::lock_guard lock(pool_.mutex_);
  pool_.spare_.push_back(this);
}

DeviceWork::Ptr GpuWorkPool::begin(const Request& request) {
  const Gpu gpu(request.in.device().index);
  std::unique_lock lock(mutex_);
  const auto fits = [&](GpuWork* work) { return work->gpu.device() == gpu.device(); };
  auto found = std::find_if(spare_.rbegin(), spare_.rend(), fits);
  if (found == spare_.rend()) {
    spare_.reserve(std::bit_ceil(all_.size() + 1));  // So that `release` cannot throw.
    spare_.push_back(&all_.emplace_back(*this, failure_, gpu));
    found = spare_.rbegin();
  }
  GpuWork* work = std::exchange(*found, spare_.back());
  spare_.pop_back();
  lock.unlock();
  DeviceWork::Ptr held(work);
  gpu.record(work->event, request.options.stream);
  return held;
}

}  // namespace cohort::detail
