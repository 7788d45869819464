#include "device/device_runtime.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "cohort/error.hpp"

namespace cohort::detail {

void DeviceRuntime::refuse_kind(const cohort_accelerator* own, Device device) {
  throw Error(
      fmt::format("the buffer's kind of device is {}, but this backend takes host and {} memory",
                  device.kind == Device::Kind::cuda ? "cuda" : "unknown", name_of_kind(own)));
}

void DeviceRuntime::raise(const cohort_text& error) { throw Error(error.text); }

DeviceRuntime DeviceRuntime::select(const cohort_accelerator* own, int local_rank,
                                    std::optional<int> chosen) {
  DeviceRuntime runtime(own, device_at(own, 0));
  int count = 0;
  runtime.invoke(runtime.table_->count, &count);
  if (count <= 0) throw Error(fmt::format("this process sees no {} device", name_of_kind(own)));
  if (chosen >= count) {
    throw Error(
        fmt::format("the setting device_ids asks for device {}, but this process sees only {}",
                    *chosen, count));
  }
  runtime.index_ = chosen.value_or(local_rank % count);
  runtime.make_current();
  return runtime;
}

void DeviceRuntime::make_current() const {
  if (table_->select != nullptr) invoke(table_->select, index_);
}

DeviceRuntime::Owned DeviceRuntime::create(cohort_resource resource, std::size_t bytes) const {
  void* handle = nullptr;
  invoke(table_->create, index_, resource, bytes, &handle);
  return {handle, Destroy{table_, index_, resource}};
}

DeviceRuntime::Owned DeviceRuntime::new_memory(std::size_t bytes) const {
  return create(COHORT_RESOURCE_DEVICE_MEMORY, std::max<std::size_t>(bytes, 1));
}
DeviceRuntime::Owned DeviceRuntime::new_pinned_memory(std::size_t bytes) const {
  return create(COHORT_RESOURCE_PINNED_MEMORY, std::max<std::size_t>(bytes, 1));
}
DeviceRuntime::Owned DeviceRuntime::new_stream() const { return create(COHORT_RESOURCE_STREAM, 0); }
DeviceRuntime::Owned DeviceRuntime::new_event() const { return create(COHORT_RESOURCE_EVENT, 0); }

void DeviceRuntime::copy_to_device(void* to, const void* from, std::size_t bytes,
                                   void* stream) const {
  if (bytes != 0) invoke(table_->copy, index_, to, from, bytes, COHORT_HOST_TO_DEVICE, stream);
}

void DeviceRuntime::copy_to_host(void* to, const void* from, std::size_t bytes,
                                 void* stream) const {
  if (bytes != 0) invoke(table_->copy, index_, to, from, bytes, COHORT_DEVICE_TO_HOST, stream);
}

void DeviceRuntime::copy_on_device(void* to, const void* from, std::size_t bytes,
                                   void* stream) const {
  if (bytes != 0) invoke(table_->copy, index_, to, from, bytes, COHORT_DEVICE_TO_DEVICE, stream);
}

bool DeviceRuntime::has_passed(const Owned& event) const {
  return invoke(table_->test, index_, event.get()) == COHORT_PLUGIN_OK;
}

void DeviceRuntime::synchronize(const Owned& event, void* stream) const {
  record(event, stream);
  while (!has_passed(event)) std::this_thread::yield();
}

}  // namespace cohort::detail
