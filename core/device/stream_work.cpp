#include "device/stream_work.hpp"

#include <algorithm>
#include <bit>

#include "device/polling.hpp"

namespace cohort::detail {

bool StreamWork::has_finished() {
  return (backlog == nullptr || backlog->is_done(launch)) &&
         (!ends_at_event || runtime.has_passed(event));
}

void StreamWork::wait() {
  if (capture.id == 0) return poll_until(failure_, [this] { return has_finished(); });
  failure_.check();
  // A capture cannot end until all of its streams have joined the first one again.
  if (!capture.has_rejoined) order_stream(capture.callers_stream);
}

void StreamWork::order_stream(void* stream) {
  if (capture.id != 0) {
    const bool is_capturing =
        capture.own_stream != nullptr && runtime.describe(capture.own_stream).capture == capture.id;
    if (is_capturing) runtime.order(event, stream);
    capture.has_rejoined = true;
    return;
  }
  if (backlog != nullptr) backlog->order_stream(launch, stream);
  if (ends_at_event) runtime.order(event, stream);
}

void StreamWork::release() noexcept {
  backlog = nullptr;
  ends_at_event = false;
  const std::lock_guard lock(pool_.mutex_);
  pool_.spare_.push_back(this);
}

DeviceWork::Ptr StreamWorkPool::begin(const DeviceRuntime& runtime, void* stream,
                                      std::uint64_t capture) {
  std::unique_lock lock(mutex_);
  const auto fits = [&](StreamWork* work) { return work->runtime == runtime; };
  auto found = std::find_if(spare_.rbegin(), spare_.rend(), fits);
  if (found == spare_.rend()) {
    spare_.reserve(std::bit_ceil(all_.size() + 1));  // So that `release` cannot throw.
    spare_.push_back(&all_.emplace_back(*this, failure_, runtime));
    found = spare_.rbegin();
  }
  StreamWork* work = std::exchange(*found, spare_.back());
  spare_.pop_back();
  lock.unlock();
  DeviceWork::Ptr held(work);
  work->capture = {capture, stream};
  runtime.record(work->event, stream);
  return held;
}

}  // namespace cohort::detail
