// The pinned memory through which data is copied between the host and a device. It is pooled, and
// kept until the process ends, because freeing it would wait for the whole device.
#pragma once

#include <algorithm>
#include <array>
#include <exception>
#include <list>

#include "cohort/buffer.hpp"
#include "control/failure_latch.hpp"
#include "device/device_runtime.hpp"
#include "plugin/capabilities.hpp"

namespace cohort::detail {

/// Two slots, so that one chunk is copied while the backend works on the other, and the stream that
/// does the copying.
struct StagingBuffers {
  explicit StagingBuffers(const DeviceRuntime& on) : runtime(on) {}

  [[nodiscard]] static std::byte* slot(const DeviceRuntime::Owned& memory, std::size_t chunk) {
    return static_cast<std::byte*>(memory.get()) + (chunk % 2 * staging_chunk_bytes);
  }
  [[nodiscard]] const DeviceRuntime::Owned& event(std::size_t chunk) const {
    return events[chunk % 2];
  }

  /// Copies bytes between the device and any host memory, after the work on `stream`, and waits.
  void copy_through(ConstBuffer from, Buffer to, const FailureLatch& failure) const;

  /// Makes `on_device` hold at least so many bytes.
  void reserve_on_device(std::size_t bytes) {
    if (on_device != nullptr && bytes <= device_bytes) return;
    on_device = runtime.new_memory(std::max(bytes, staging_chunk_bytes));
    device_bytes = std::max(bytes, staging_chunk_bytes);
  }
  /// Frees `on_device` if it is too large to keep.
  void trim_on_device() {
    if (device_bytes > 16 * staging_chunk_bytes) on_device = nullptr;
  }

  DeviceRuntime runtime;
  DeviceRuntime::Owned stream = runtime.new_stream();
  std::array<DeviceRuntime::Owned, 2> events{runtime.new_event(), runtime.new_event()};
  DeviceRuntime::Owned pinned = runtime.new_pinned_memory(2 * staging_chunk_bytes);
  DeviceRuntime::Owned on_device;
  std::size_t device_bytes = 0;
  bool was_interrupted = false;  ///< A failed call may have left work on the stream.
};

/// Borrows buffers from the pool, or makes new ones.
class StagingLease {
 public:
  explicit StagingLease(const DeviceRuntime& runtime);
  StagingLease(const StagingLease&) = delete;
  StagingLease& operator=(const StagingLease&) = delete;
  ~StagingLease();

  StagingBuffers* operator->() { return &held_.front(); }

 private:
  std::list<StagingBuffers> held_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace cohort::detail
