// Ties a call to its caller's CUDA stream when the call does not run on that stream itself. An
// event marks the point after which the input is ready, and the call waits for that event.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "device/backlog.hpp"
#include "device/gpu.hpp"
#include "device/polling.hpp"
#include "host/executor.hpp"

namespace cohort::detail {

class GpuWorkPool;

/// With neither `backlog` nor `ends_at_event`, the call has had its effect once `Executor::run` has
/// returned.
class GpuWork final : public DeviceWork {
 public:
  GpuWork(GpuWorkPool& pool, const FailureLatch& failure, const Gpu& on)
      : gpu(on), pool_(pool), failure_(failure) {}

  void wait() override {
    poll_until(failure_, [this] { return has_finished(); });
  }
  bool done() override { return has_finished() || failure_.is_set(); }
  void order_stream(void* stream) override {
    if (backlog != nullptr) backlog->order_stream(call, stream);
    if (ends_at_event) gpu.order(event, stream);
  }

  Gpu gpu;
  Gpu::Owned event = gpu.new_event();
  Gpu::Owned copy_stream;      ///< Made when it is first needed.
  bool ends_at_event = false;  ///< The call was a copy on the caller's stream, before the event.
  Backlog* backlog = nullptr;  ///< Set if the call is enqueued on a stream-ordered backend.
  Backlog::CallId call;

 private:
  bool has_finished() {
    return (backlog == nullptr || backlog->is_done(call)) &&
           (!ends_at_event || gpu.has_passed(event));
  }
  void release() noexcept override;

  GpuWorkPool& pool_;
  const FailureLatch& failure_;
};

/// Reuses the objects, since making an event for each call would be slow. Any thread may use it.
class GpuWorkPool {
 public:
  explicit GpuWorkPool(const FailureLatch& failure) : failure_(failure) {}

  /// Records the event at the present end of the request's stream.
  DeviceWork::Ptr begin(const Request& request);

 private:
  friend GpuWork;

  const FailureLatch& failure_;
  std::mutex mutex_;
  std::list<GpuWork> all_;
  std::vector<GpuWork*> spare_;
};

}  // namespace cohort::detail
