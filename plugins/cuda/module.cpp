// Offers CUDA's memory, streams and events through a C table. Core loads this module at run time,
// so libcohort does not link CUDA.
#include "core/device/module.h"

#include "backends/cuda/runtime.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::cuda {
namespace {

template <class Fn>
int on_device(int device, cohort_text* error, const Fn& fn) noexcept {
  return detail::guarded(error, [&] {
    use_device(device);
    fn();
  });
}

int select(int local_rank, int* device, cohort_text* error) {
  return detail::guarded(error, [&] { *device = select_device(local_rank); });
}

int create(int device, int resource, std::size_t bytes, void** handle, cohort_text* error) {
  return on_device(device, error, [&] {
    if (resource == COHORT_CUDA_DEVICE_MEMORY) {
      check(cudaMalloc(handle, bytes), "cudaMalloc");
    } else if (resource == COHORT_CUDA_PINNED_MEMORY) {
      check(cudaHostAlloc(handle, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    } else if (resource == COHORT_CUDA_STREAM) {
      // At the highest priority, communication does not queue behind the kernels that it overlaps.
      int highest = 0;
      cudaStream_t stream = nullptr;
      check(cudaDeviceGetStreamPriorityRange(nullptr, &highest),
            "cudaDeviceGetStreamPriorityRange");
      check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
            "cudaStreamCreateWithPriority");
      *handle = stream;
    } else {
      *handle = create_event();
    }
  });
}

void destroy(int resource, void* handle) {
  if (resource == COHORT_CUDA_DEVICE_MEMORY) cudaFree(handle);
  if (resource == COHORT_CUDA_PINNED_MEMORY) cudaFreeHost(handle);
  if (resource == COHORT_CUDA_STREAM) cudaStreamDestroy(static_cast<cudaStream_t>(handle));
  if (resource == COHORT_CUDA_EVENT) cudaEventDestroy(static_cast<cudaEvent_t>(handle));
}

int copy(int device, void* to, const void* from, std::size_t bytes, void* stream,
         cohort_text* error) {
  return on_device(device, error, [&] {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
          "cudaMemcpyAsync");
  });
}

int record(int device, void* event, void* stream, cohort_text* error) {
  return on_device(device, error, [&] {
    check(cudaEventRecord(static_cast<cudaEvent_t>(event), static_cast<cudaStream_t>(stream)),
          "cudaEventRecord");
  });
}

int order(int device, void* event, void* stream, cohort_text* error) {
  return on_device(device, error, [&] {
    order_after(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(event));
  });
}

int test(int device, void* event, cohort_text* error) {
  bool complete = true;
  const int status =
      on_device(device, error, [&] { complete = is_complete(static_cast<cudaEvent_t>(event)); });
  return complete ? status : COHORT_PLUGIN_PENDING;
}

int check_memory(int device, const void* data, cohort_text* error) {
  return on_device(device, error, [&] {
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, data), "cudaPointerGetAttributes");
    const bool is_elsewhere = found.type == cudaMemoryTypeDevice && found.device != device;
    if (found.type != cudaMemoryTypeUnregistered && !is_elsewhere) return;
    throw std::runtime_error(
        "a buffer is said to be on GPU " + std::to_string(device) + ", but is " +
        (is_elsewhere ? "on GPU " + std::to_string(found.device) : std::string("host memory")));
  });
}

int check_stream(int device, void* stream, cohort_text* error) {
  return on_device(device, error, [&] {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture),
          "cudaStreamIsCapturing");
    if (capture == cudaStreamCaptureStatusNone) return;
    throw std::runtime_error(
        "the stream is capturing a CUDA graph, which cohort's calls cannot join");
  });
}

}  // namespace
}  // namespace cohort::cuda

const cohort_cuda* cohort_cuda_entry() {
  using namespace cohort::cuda;
  static constexpr cohort_cuda table{.release = COHORT_CUDA_RELEASE,
                                     .select = cohort::cuda::select,
                                     .create = create,
                                     .destroy = destroy,
                                     .copy = copy,
                                     .record = record,
                                     .order = order,
                                     .test = test,
                                     .check_memory = check_memory,
                                     .check_stream = check_stream};
  return &table;
}
