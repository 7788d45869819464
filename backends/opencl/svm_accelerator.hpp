// OpenCL as a kind of device: shared virtual memory (SVM), in-order command queues and events.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/opencl/device_context.hpp"
#include "backends/opencl/platform.hpp"
#include "cohort/accelerator.hpp"

namespace cohort::opencl {

class SvmAccelerator final : public Accelerator {
 public:
  /// The process's one object. It starts nothing, and is never destroyed.
  static SvmAccelerator& instance();

  /// Starts the runtime on the platform whose name contains `wanted`, or on the first one. A
  /// process stays on one platform, so this throws if it has started on another.
  void start(const std::optional<std::string>& wanted);
  [[nodiscard]] bool has_started() const { return has_started_; }

  /// Makes the device's context on first use. It lives as long as the process.
  DeviceContext& context_of(int device);

  int count() override;
  void* create(int device, cohort_resource resource, std::size_t bytes) override;
  void destroy(int device, cohort_resource resource, void* handle) noexcept override;
  void copy(int device, void* to, const void* from, std::size_t bytes, cohort_direction direction,
            void* stream) override;
  void record(int device, void* event, void* stream) override;
  void order(int device, void* event, void* stream) override;
  bool test(int device, void* event) override;
  void check_memory(int device, const void* data) override;
  void describe_stream(int device, void* stream, cohort_stream_facts& facts) override;

 private:
  SvmAccelerator();

  std::atomic<bool> has_started_ = false;
  std::mutex mutex_;  // Guards the members below.
  std::optional<Platform> platform_;
  std::vector<std::unique_ptr<DeviceContext>> contexts_;
};

}  // namespace cohort::opencl
