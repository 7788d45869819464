// The stand-in's libcudart.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "cuda_standin/machine.hpp"

using namespace standin;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "another error";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaPeekAtLastError() { return cudaSuccess; }

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = number_from("STANDIN_DRIVER", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&] { *count = gpu().count; });
}

cudaError_t cudaGetDevice(int* device) {
  return call(__func__, [&] { *device = current_device; });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&] {
    if (device < 0 || device >= gpu().count) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return call(__func__,
              [&] { std::snprintf(pciBusId, len, "0000:%02X:00.0", visible_gpus().at(device)); });
}

cudaError_t cudaDeviceSynchronize() {
  std::vector<Mark> ends;
  const cudaError_t error = call(__func__, [&] {
    ++gpu().counters.device_syncs;
    for (const auto& stream : gpu().busy) ends.push_back({stream, stream->end()});
    for (const Mark& end : ends) want(end);
  });
  for (const Mark& end : ends) wait_for(end);
  return error;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return call(__func__, [&] { *devPtr = allocate(size, current_device); });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] { *pHost = allocate(size, -1); });
}

cudaError_t cudaFree(void* devPtr) { return release(devPtr); }
cudaError_t cudaFreeHost(void* ptr) { return release(ptr); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return call(__func__, [&] {
    *attributes = {};
    if (const Block* block = block_of(ptr).second) {
      attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = block->device;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    if (count == 0) return;
    require_view(dst, count);
    require_view(src, count);
    Counters& counters = gpu().counters;
    ++counters.copies;
    counters.copies_in_flight = std::max(counters.copies_in_flight, ++gpu().copies_pending);
    launch(stream, [=] {
      std::memmove(require_view(dst, count), require_view(src, count), count);
      --gpu().copies_pending;
      return true;
    });
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  Mark copied;
  const cudaError_t error = call(__func__, [&] {
    const auto resolve = [&](const void* data) {
      return device_of(data) >= 0 ? require_view(data, count) : const_cast<void*>(data);
    };
    copied = launch_after(nullptr, {}, [to = resolve(dst), from = resolve(src), count] {
      if (count != 0) std::memmove(to, from, count);
      return true;
    });
  });
  wait_for(copied);
  return error;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return call(__func__, [&] {
    if (leastPriority != nullptr) *leastPriority = 0;
    if (greatestPriority != nullptr) *greatestPriority = -5;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return call(__func__, [&] {
    const auto stream = std::make_shared<Stream>(
        Stream{.device = current_device, .blocking = (flags & cudaStreamNonBlocking) == 0});
    gpu().streams[stream.get()] = stream;
    ++gpu().counters.created;
    *pStream = reinterpret_cast<cudaStream_t>(stream.get());
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { gpu().streams.erase(stream_of(stream).get()); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Mark end;
  const cudaError_t error = call(__func__, [&] { end = launch_after(stream, {}, nothing); });
  wait_for(end);
  return error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] { launch_after(stream, event_of(event).mark, nothing); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call(__func__, [&] { stream_of(stream)->capturing = true; });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return call(__func__, [&] {
    *pCaptureStatus =
        stream_of(stream)->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] {
    auto made = std::make_unique<Event>(Event{.device = current_device});
    *event = reinterpret_cast<cudaEvent_t>(made.get());
    gpu().events[*event] = std::move(made);
    ++gpu().counters.created;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { gpu().events.erase(&event_of(event)); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&] {
    if (event_of(event).device != device_of(stream)) return cudaErrorInvalidResourceHandle;
    event_of(event).mark = launch_after(stream, {}, nothing);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__,
              [&] { return has_passed(event_of(event).mark) ? cudaSuccess : cudaErrorNotReady; });
}
