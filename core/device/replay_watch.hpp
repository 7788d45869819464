// Finds captured calls that are stuck in a replay of their graph. The application launches a graph
// without cohort, so each call is captured between two tiny copies that mark it in pinned memory.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <tuple>

#include "call/request.hpp"
#include "device/device_runtime.hpp"
#include "health/watchdog.hpp"

namespace cohort::detail {

/// Any thread may use it.
class ReplayWatch {
 public:
  /// The two bytes that a replay writes, and the device memory that it copies them from.
  struct Marker {
    std::byte* state;
    const std::byte* constants;

    /// These enqueue the copies, before and after the call.
    void begin(const DeviceRuntime& runtime, void* stream) const;
    void end(const DeviceRuntime& runtime, void* stream) const;
  };

  explicit ReplayWatch(Watchdog& watchdog) : watchdog_(watchdog) {}

  /// For the call that is in progress on `queue`. Like calls share a marker, so that capturing them
  /// again and again takes no more memory.
  Marker marker_for(const DeviceRuntime& runtime, const Recorder& queue, const Request& request,
                    Seconds timeout);

  /// Call it every few milliseconds. It shows the watchdog each call that has not moved for a
  /// while.
  void poll();

  /// The recorder of a call that `poll` has found stuck, on which to report an error; or null.
  [[nodiscard]] const Recorder* stuck_call();

  /// Whether some call is being replayed at this moment.
  [[nodiscard]] bool is_replaying();

  /// Stops showing calls to the watchdog.
  void hide();

 private:
  struct Call {
    Marker marker{};
    std::uint64_t number = 0;
    cohort_signature signature{};
    CallOptions options;
    Seconds timeout{};
    int still_polls = 0;
    std::unique_ptr<Recorder> recorder;  ///< Made when the call is first shown.
    Registration watched;
    const Recorder* queue = nullptr;
  };
  using Key = std::tuple<const Recorder*, const char*, int, std::uint64_t, std::uint8_t, double>;

  void show(Call& call);

  Watchdog& watchdog_;
  std::mutex mutex_;
  std::map<Key, Call> calls_;
};

}  // namespace cohort::detail
