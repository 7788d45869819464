// The pinned memory through which data is copied between the host and a GPU. It is pooled, and kept
// until the process ends, because freeing it would wait for the whole GPU.
#pragma once

#include <array>
#include <exception>
#include <list>

#include "device/gpu.hpp"
#include "plugin/capabilities.hpp"

namespace cohort::detail {

/// Two slots, so that one chunk is copied while the backend works on the other, and the stream that
/// does the copying.
struct StagingBuffers {
  explicit StagingBuffers(const Gpu& on) : gpu(on) {}

  [[nodiscard]] static std::byte* slot(const Gpu::Owned& memory, std::size_t chunk) {
    return static_cast<std::byte*>(memory.get()) + (chunk % 2 * staging_chunk_bytes);
  }
  [[nodiscard]] const Gpu::Owned& event(std::size_t chunk) const { return events[chunk % 2]; }

  void add_device_memory() {
    if (on_device == nullptr) on_device = gpu.new_memory(2 * staging_chunk_bytes);
  }

  Gpu gpu;
  Gpu::Owned stream = gpu.new_stream();
  std::array<Gpu::Owned, 2> events{gpu.new_event(), gpu.new_event()};
  Gpu::Owned pinned = gpu.new_pinned_memory(2 * staging_chunk_bytes);
  Gpu::Owned on_device;
  bool was_interrupted = false;  ///< A failed call may have left work on the stream.
};

/// Borrows buffers from the pool, or makes new ones.
class StagingLease {
 public:
  explicit StagingLease(const Gpu& gpu);
  StagingLease(const StagingLease&) = delete;
  StagingLease& operator=(const StagingLease&) = delete;
  ~StagingLease();

  StagingBuffers* operator->() { return &held_.front(); }

 private:
  std::list<StagingBuffers> held_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace cohort::detail
