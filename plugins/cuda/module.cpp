// CUDA as an accelerator. Core loads this module at run time, so libcohort does not link CUDA.
#include <array>
#include <cstdint>
#include <string>
#include <utility>

#include "backends/cuda/runtime.hpp"
#include "cohort/accelerator.hpp"

namespace cohort::cuda {
namespace {

class Cuda final : public Accelerator {
 public:
  Cuda() noexcept : Accelerator("cuda", COHORT_MEMORY_CUDA, dlpack_cuda) {}

  int count() override { return count_devices(); }
  void select(int device) override { check(cudaSetDevice(device), "cudaSetDevice"); }

  void* create(int device, cohort_resource resource, std::size_t bytes) override {
    const RelaxedCapture relaxed;
    use_device(device);
    if (resource == COHORT_RESOURCE_STREAM) return create_stream();
    if (resource == COHORT_RESOURCE_EVENT) return create_event();
    void* memory = nullptr;
    if (resource == COHORT_RESOURCE_DEVICE_MEMORY) {
      check(cudaMalloc(&memory, bytes), "cudaMalloc");
    } else {
      check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "cudaHostAlloc");
    }
    return memory;
  }

  void destroy(int device, cohort_resource resource, void* handle) noexcept override {
    const RelaxedCapture relaxed;
    // On a new thread, freeing would otherwise create a context on GPU 0.
    if (resource <= COHORT_RESOURCE_PINNED_MEMORY) cudaSetDevice(device);
    if (resource == COHORT_RESOURCE_DEVICE_MEMORY) cudaFree(handle);
    if (resource == COHORT_RESOURCE_PINNED_MEMORY) cudaFreeHost(handle);
    if (resource == COHORT_RESOURCE_STREAM) cudaStreamDestroy(as_stream(handle));
    if (resource == COHORT_RESOURCE_EVENT) cudaEventDestroy(as_event(handle));
  }

  void copy(int device, void* to, const void* from, std::size_t bytes,
            cohort_direction /*direction*/, void* stream) override {
    use_device(device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, as_stream(stream)),
          "cudaMemcpyAsync");
  }

  void record(int device, void* event, void* stream) override {
    use_device_for(stream, device);
    check(cudaEventRecord(as_event(event), as_stream(stream)), "cudaEventRecord");
  }

  void order(int device, void* event, void* stream) override {
    use_device_for(stream, device);
    order_after(as_stream(stream), as_event(event));
  }

  bool test(int device, void* event) override {
    use_device(device);
    return is_complete(as_event(event));
  }

  // Core has just described the call's stream, so this thread has a GPU.
  void check_memory(int device, const void* data) override {
    // A loop passes the same buffers in every step, and the query costs as much as the rest of a
    // call.
    thread_local std::array<std::pair<const void*, int>, 251> accepted{};
    auto& remembered = accepted[reinterpret_cast<std::uintptr_t>(data) % accepted.size()];
    if (remembered == std::pair(data, device)) return;
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, data), "cudaPointerGetAttributes");
    const bool is_elsewhere = found.type == cudaMemoryTypeDevice && found.device != device;
    if (found.type == cudaMemoryTypeDevice && !is_elsewhere) remembered = {data, device};
    if (found.type != cudaMemoryTypeUnregistered && !is_elsewhere) return;
    throw std::runtime_error(
        "a buffer is said to be on GPU " + std::to_string(device) + ", but is " +
        (is_elsewhere ? "on GPU " + std::to_string(found.device) : std::string("host memory")));
  }

  void describe_stream(int device, void* stream, cohort_stream_facts& facts) override {
    use_device_for(stream, device);
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(as_stream(stream), &status), "cudaStreamIsCapturing");
    facts.is_per_thread = stream == cudaStreamPerThread ? 1 : 0;
    if (status == cudaStreamCaptureStatusNone) return;
    if (status == cudaStreamCaptureStatusInvalidated) {
      throw std::runtime_error("the stream's capture of a CUDA graph has failed earlier; end it");
    }
    unsigned long long id = 0;
    check(cudaStreamGetCaptureInfo(as_stream(stream), &status, &id), "cudaStreamGetCaptureInfo");
    facts.capture = id + 1;  // CUDA does not promise that an id is not 0.
  }

 private:
  static constexpr int dlpack_cuda = 2;

  static cudaStream_t as_stream(void* handle) { return static_cast<cudaStream_t>(handle); }
  static cudaEvent_t as_event(void* handle) { return static_cast<cudaEvent_t>(handle); }

  // Only the default streams depend on the current GPU. But a thread's first call must name its GPU
  // in any case, or CUDA would create a context on GPU 0.
  static void use_device_for(void* stream, int device) {
    thread_local bool has_device = false;
    const bool is_default =
        stream == nullptr || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
    if (is_default || !has_device) use_device(device);
    has_device = true;
  }

  // At the highest priority, communication does not queue behind the kernels that it overlaps.
  static cudaStream_t create_stream() {
    int highest = 0;
    cudaStream_t stream = nullptr;
    check(cudaDeviceGetStreamPriorityRange(nullptr, &highest), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest),
          "cudaStreamCreateWithPriority");
    return stream;
  }
};

}  // namespace
}  // namespace cohort::cuda

// The object is never destroyed, since a scope may still end while the process exits.
extern "C" COHORT_API const cohort_accelerator* cohort_cuda_accelerator() {
  static const auto* const cuda = new cohort::cuda::Cuda;
  return &cuda->table();
}
