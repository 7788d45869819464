// Helpers for the CUDA runtime, which the nccl backend and core's CUDA module share.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace cohort::cuda {

/// Throws `std::runtime_error`, naming `call`, unless `result` is cudaSuccess.
inline void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  // Clear the error, or the application's next cudaGetLastError would blame its own kernel.
  static_cast<void>(cudaGetLastError());
  throw std::runtime_error(std::string(call) + " failed: " + cudaGetErrorString(result));
}

inline std::runtime_error no_driver() {
  return std::runtime_error(
      "no NVIDIA driver is installed (libcuda.so.1); in a container, pass the GPUs in, as with "
      "docker run --gpus all");
}

inline std::runtime_error old_driver(int version) {
  return std::runtime_error("the NVIDIA driver supports CUDA " + std::to_string(version / 1000) +
                            ", but cohort was built for CUDA " +
                            std::to_string(CUDART_VERSION / 1000) + "; update the driver");
}

inline std::runtime_error no_device() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return std::runtime_error("the NVIDIA driver is installed, but no GPU is visible" +
                            (visible != nullptr
                                 ? "; CUDA_VISIBLE_DEVICES is \"" + std::string(visible) + '"'
                                 : std::string("; see what nvidia-smi lists")));
}

/// Makes a GPU current on this thread. The previous one is not restored: on a new thread it is GPU
/// 0, and restoring it would make every rank create a context on that GPU.
inline void use_device(int ordinal) {
  int current = -1;
  check(cudaGetDevice(&current), "cudaGetDevice");
  if (current != ordinal) check(cudaSetDevice(ordinal), "cudaSetDevice");
}

/// Starts CUDA, and counts the visible GPUs. Throws if there is none.
inline int count_devices() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver || result == cudaErrorStubLibrary) {
    // The runtime reports an insufficient driver also when there is no driver at all.
    int version = 0;
    static_cast<void>(cudaDriverGetVersion(&version));
    throw version == 0 || result == cudaErrorStubLibrary ? no_driver() : old_driver(version);
  }
  if (result == cudaErrorNoDevice || (result == cudaSuccess && count == 0)) throw no_device();
  check(result, "cudaGetDeviceCount");
  return count;
}

/// While it lives, this thread's calls do not break a graph capture on any of the application's
/// threads. CUDA otherwise forbids allocations and queries during one.
class RelaxedCapture {
 public:
  RelaxedCapture() noexcept { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// A new event without timing, which the caller destroys.
inline cudaEvent_t create_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  return event;
}

/// Makes later work on `stream` run after `event`.
inline void order_after(cudaStream_t stream, cudaEvent_t event) {
  check(cudaStreamWaitEvent(stream, event, 0), "cudaStreamWaitEvent");
}

/// Whether the work before an event has finished. Throws if that work has failed.
inline bool is_complete(cudaEvent_t event) {
  const RelaxedCapture relaxed;
  const cudaError_t result = cudaEventQuery(event);
  if (cudaPeekAtLastError() == cudaErrorNotReady) static_cast<void>(cudaGetLastError());
  if (result != cudaErrorNotReady) check(result, "work on the GPU");
  return result == cudaSuccess;
}

}  // namespace cohort::cuda
