// Matches libtorch's devices and streams with cohort's. Not public.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <exception>
#include <optional>
#include <string>
#include <utility>

#include "cohort/detail/tensor_calls.hpp"
#include "cohort/device.hpp"
#include "cohort/error.hpp"
#include "cohort/torch/version.hpp"

// Older versions of libtorch give a stream's handle only through headers that include CUDA's.
#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <c10/cuda/CUDAStream.h>
#define COHORT_TORCH_CUDA_HEADERS
#endif

namespace cohort::detail {

// libtorch's name for the one kind of device whose memory the backend takes.
inline std::string usable_device_type() {
  const cohort_accelerator* accelerator = backend_accelerator();
  return accelerator != nullptr ? accelerator->name : "cuda";
}

// cohort's name for a device of libtorch's, if calls can take its memory.
inline std::optional<Device> find_device(at::Device device) {
  if (device.is_cpu()) return Device{};
  const cohort_accelerator* accelerator = backend_accelerator();
  if (accelerator == nullptr) {
    return device.is_cuda() ? std::optional(Device::cuda(device.index())) : std::nullopt;
  }
  if (c10::DeviceTypeName(device.type(), true) != accelerator->name) return std::nullopt;
  return Device{static_cast<Device::Kind>(accelerator->memory), device.index()};
}

// The same, but it throws `Error` for any other device. `name` says what is on it.
inline Device device_of(at::Device device, std::string_view name = "the tensor") {
  if (const std::optional<Device> found = find_device(device)) return *found;
  throw Error(c10::str(name, " is on the device ", device, ", but this backend takes only \"cpu\" ",
                       "and \"", usable_device_type(), "\"; move it, or choose a backend for it"));
}

// The stream on which libtorch runs this thread's work on a device other than the CPU.
inline c10::Stream current_stream(at::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// The runtime's own handle of a libtorch stream, such as a `cudaStream_t`.
template <class Stream>
void* handle_of(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
#ifdef COHORT_TORCH_CUDA_HEADERS
    if (stream.device().is_cuda()) return c10::cuda::CUDAStream(stream).stream();
#endif
    throw Error(c10::str("this libtorch does not give the handle of a stream on ", stream.device(),
                         "; use 2.11 or later, or for CUDA put its headers on the include path"));
  }
}

// `options` with the device's current stream, unless they name a stream already.
inline CallOptions on_current_stream(at::Device device, CallOptions options) {
  if (!device.is_cpu() && options.stream == nullptr)
    options.stream = handle_of(current_stream(device));
  return options;
}

// Makes later work on `later` wait for the work that is on `earlier` now. The host does not wait.
inline void order_streams(const c10::Stream& earlier, const c10::Stream& later) {
  if (earlier == later) return;
  c10::Event event(earlier.device_type());
  event.record(earlier);
  event.block(later);
}

// Keeps memory that another stream may have allocated from being reused, once it is freed, before
// the current stream's work so far is done.
inline void note_use_on_current_stream(const c10::DataPtr& memory) {
  if (memory.device().is_cpu()) return;
  c10::impl::VirtualGuardImpl(memory.device().type())
      .recordDataPtrOnStream(memory, current_stream(memory.device()));
}

// libtorch runs its kernels on the current stream, and reuses freed memory in that stream's order.
// So a call that copies or allocates tensors must be on that stream too. While this object lives,
// the current stream stands in for the one that the options name: it first waits for that stream,
// and in the end that stream waits for it.
class StreamDetour {
 public:
  StreamDetour(at::Device device, const CallOptions& options) : options_(options) {
    void* const named = std::exchange(options_.stream, nullptr);
    if (named == nullptr || device.is_cpu()) return;
    device_ = device_of(device);
    current_ = handle_of(current_stream(device));
    if (named == current_) return;
    order_streams(device_, named, current_);
    named_ = named;
  }
  StreamDetour(const StreamDetour&) = delete;
  StreamDetour& operator=(const StreamDetour&) = delete;

  ~StreamDetour() noexcept(false) {
    if (named_ == nullptr) return;
    try {
      order_streams(device_, current_, named_);
    } catch (...) {
      if (std::uncaught_exceptions() == exceptions_at_start_) throw;
    }
  }

  // The options for calls on tensors in the meantime. They name no stream.
  [[nodiscard]] const CallOptions& options() const { return options_; }

 private:
  CallOptions options_;
  Device device_;
  void* current_ = nullptr;
  void* named_ = nullptr;  // Null if there is nothing to order.
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace cohort::detail

#undef COHORT_TORCH_CUDA_HEADERS
