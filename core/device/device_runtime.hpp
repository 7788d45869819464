// One GPU or other accelerator: the C++ wrapper of `cohort_accelerator` in plugin.h. Everything
// here throws `Error`.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "cohort/plugin.h"
#include "cohort/types.hpp"
#include "device/cuda.hpp"

namespace cohort::detail {

/// A cheap handle. Wherever it takes `own`, that is the backend's accelerator, or null for CUDA.
class DeviceRuntime {
 public:
  struct Destroy {
    const cohort_accelerator* table = nullptr;
    int device = 0;
    cohort_resource resource{};
    void operator()(void* handle) const noexcept {
      table->destroy(table->context, device, resource, handle);
    }
  };
  /// Owns memory, a stream or an event. Freeing memory may wait for all work on the device.
  using Owned = std::unique_ptr<void, Destroy>;

  /// Throws if the device is not of the accelerator's kind.
  DeviceRuntime(const cohort_accelerator* own, Device device) : index_(device.index) {
    if (device.kind != device_at(own, 0).kind) refuse_kind(own, device);
    table_ = own != nullptr ? own : &cuda_accelerator();
  }

  /// Starts the runtime, and makes a rank's device current: the `chosen` one, or else that of its
  /// local rank.
  static DeviceRuntime select(const cohort_accelerator* own, int local_rank,
                              std::optional<int> chosen);

  /// These two load and start nothing.
  static Device device_at(const cohort_accelerator* own, int index) {
    return {own != nullptr ? static_cast<Device::Kind>(own->memory) : Device::Kind::cuda, index};
  }
  static const char* name_of_kind(const cohort_accelerator* own) {
    return own != nullptr ? own->name : "cuda";
  }

  [[nodiscard]] Device device() const { return device_at(table_, index_); }
  friend bool operator==(const DeviceRuntime&, const DeviceRuntime&) = default;

  void make_current() const;

  [[nodiscard]] Owned new_memory(std::size_t bytes) const;
  [[nodiscard]] Owned new_pinned_memory(std::size_t bytes) const;
  [[nodiscard]] Owned new_stream() const;
  [[nodiscard]] Owned new_event() const;

  /// These enqueue a copy. The host's side is pinned memory.
  void copy_to_device(void* to, const void* from, std::size_t bytes, void* stream) const;
  void copy_to_host(void* to, const void* from, std::size_t bytes, void* stream) const;
  void copy_on_device(void* to, const void* from, std::size_t bytes, void* stream) const;

  void record(const Owned& event, void* stream) const {
    invoke(table_->record, index_, event.get(), stream);
  }
  /// Makes the stream wait for the event.
  void order(const Owned& event, void* stream) const {
    invoke(table_->order, index_, event.get(), stream);
  }
  [[nodiscard]] bool has_passed(const Owned& event) const;
  /// Waits, with no deadline, for the work that is on a stream now.
  void synchronize(const Owned& event, void* stream) const;

  /// Refuses memory that is not this device's, where the runtime can tell.
  void check_memory(const void* data) const {
    if (table_->check_memory != nullptr) invoke(table_->check_memory, index_, data);
  }
  [[nodiscard]] cohort_stream_facts describe(void* stream) const {
    cohort_stream_facts facts{.size = sizeof facts, .is_per_thread = 0, .capture = 0};
    if (table_->describe_stream != nullptr) invoke(table_->describe_stream, index_, stream, &facts);
    return facts;
  }

 private:
  template <class Entry, class... Args>
  int invoke(Entry entry, Args... args) const {
    cohort_text error;
    error.text[0] = '\0';
    const int status = entry(table_->context, args..., &error);
    if (status != COHORT_PLUGIN_OK && status != COHORT_PLUGIN_PENDING) raise(error);
    return status;
  }
  [[noreturn]] static void raise(const cohort_text& error);
  [[noreturn]] static void refuse_kind(const cohort_accelerator* own, Device device);
  [[nodiscard]] Owned create(cohort_resource resource, std::size_t bytes) const;

  const cohort_accelerator* table_ = nullptr;
  int index_;
};

}  // namespace cohort::detail
