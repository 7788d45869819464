// Ties a call to its caller's stream when the call does not run on that stream itself. An event
// marks the point after which the input is ready, and the call waits for that event.
#pragma once

#include <list>
#include <mutex>
#include <vector>

#include "device/backlog.hpp"
#include "device/device_runtime.hpp"
#include "host/executor.hpp"

namespace cohort::detail {

class StreamWorkPool;

/// With neither `backlog` nor `ends_at_event`, the call has had its effect once `Executor::run` has
/// returned.
class StreamWork final : public DeviceWork {
 public:
  /// For a call that joins the capture of a graph. It has no result that the host could wait for.
  struct Capture {
    std::uint64_t id = 0;
    void* callers_stream = nullptr;
    void* own_stream = nullptr;  ///< The stream of cohort's that the call was captured on.
    bool has_rejoined = false;   ///< Some stream of the application's waits for the call.
  };

  StreamWork(StreamWorkPool& pool, const FailureLatch& failure, const DeviceRuntime& on)
      : runtime(on), pool_(pool), failure_(failure) {}

  void wait() override;
  bool done() override { return capture.id != 0 || has_finished() || failure_.is_set(); }
  void order_stream(void* stream) override;

  DeviceRuntime runtime;
  DeviceRuntime::Owned event = runtime.new_event();
  DeviceRuntime::Owned copy_stream;  ///< Made when it is first needed.
  bool ends_at_event = false;        ///< The event has been recorded again, behind the call.
  Backlog* backlog = nullptr;        ///< Set if the call is enqueued on a stream-ordered backend.
  Backlog::LaunchId launch;
  Capture capture;

 private:
  bool has_finished();
  void release() noexcept override;

  StreamWorkPool& pool_;
  const FailureLatch& failure_;
};

/// Reuses the objects, since making an event for each call would be slow. Any thread may use it.
class StreamWorkPool {
 public:
  explicit StreamWorkPool(const FailureLatch& failure) : failure_(failure) {}

  /// Records the event at the present end of the stream. `capture` is the stream's, or 0.
  DeviceWork::Ptr begin(const DeviceRuntime& runtime, void* stream, std::uint64_t capture);

 private:
  friend StreamWork;

  const FailureLatch& failure_;
  std::mutex mutex_;
  std::list<StreamWork> all_;
  std::vector<StreamWork*> spare_;
};

}  // namespace cohort::detail
