// The stand-in's devices, streams and events, as libcudart offers them.
#include <array>
#include <atomic>
#include <cstdio>
#include <string_view>

#include "cuda_standin/machine.hpp"

namespace standin {
namespace {

const std::shared_ptr<Event>& event_of(cudaEvent_t handle) {
  return find_object(gpu().events, handle, "an event");
}

// The host may ask about a stream or an event only outside a capture.
template <class Object>
cudaError_t check_query(const Object& object) {
  const cudaError_t error = check_uncaptured(object);
  return error != cudaSuccess ? error : check_unsafe_call();
}

cudaError_t record_by_handles(cudaEvent_t event, cudaStream_t handle, unsigned flags) {
  const auto stream = stream_of(handle);
  if (event_of(event)->device != stream->device) return cudaErrorInvalidResourceHandle;
  return record(event_of(event), stream, flags == cudaEventRecordExternal);
}

}  // namespace

std::shared_ptr<Stream> stream_of(cudaStream_t handle) {
  const bool legacy = handle == nullptr || handle == cudaStreamLegacy;
  if (!legacy && handle != cudaStreamPerThread) {
    return find_object(gpu().streams, handle, "a stream");
  }
  const auto own_streams = []() -> auto& {
    thread_local std::map<int, std::shared_ptr<Stream>> streams;
    return streams;
  };
  auto& stream = (legacy ? gpu().legacy_streams : own_streams())[current_device];
  if (!stream) {
    stream = std::make_shared<Stream>(Stream{.device = current_device, .legacy = legacy});
  }
  return stream;
}

int device_of(const Stream& stream) { return stream.device; }

void launch(cudaStream_t stream, std::function<bool()> kernel) {
  const auto guard = lock();
  noted(submit(stream_of(stream), {.step = std::move(kernel)}));
}

}  // namespace standin

using namespace standin;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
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
    case cudaErrorIllegalState:
      return "the operation cannot be performed in the present state";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureMerge:
      return "operation would result in a merge of separate capture sequences";
    case cudaErrorStreamCaptureUnmatched:
      return "capture was not ended in the same stream as it began";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
      return "operation would make the legacy stream depend on a capturing blocking stream";
    case cudaErrorCapturedEvent:
      return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureWrongThread:
      return "attempt to terminate a thread-local capture sequence from another thread";
    default:
      return "another error";
  }
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = number_from("STANDIN_DRIVER", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* runtimeVersion) {
  *runtimeVersion = CUDART_VERSION;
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
  return call(__func__, [&] {
    if (device < 0 || device >= gpu().count) return cudaErrorInvalidDevice;
    std::snprintf(pciBusId, len, "0000:%02X:00.0", visible_gpus().at(device));
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* pciBusId) {
  return call(__func__, [&] {
    for (int each = 0; each < gpu().count; ++each) {
      std::array<char, 16> id{};
      cudaDeviceGetPCIBusId(id.data(), id.size(), each);
      if (std::string_view(id.data()) != pciBusId) continue;
      *device = each;
      return cudaSuccess;
    }
    return cudaErrorInvalidDevice;
  });
}

cudaError_t cudaDeviceSynchronize() {
  const cudaError_t error = call(__func__, check_device_uncaptured);
  if (error == cudaSuccess) wait_for_all_work();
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

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithFlags(pStream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { gpu().streams.erase(stream_of(stream).get()); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Mark end;
  const cudaError_t result = call(__func__, [&] {
    const cudaError_t error = check_query(*stream_of(stream));
    if (error == cudaSuccess) end = enqueue(stream_of(stream));
    return error;
  });
  if (result == cudaSuccess) wait_for(end);
  return result;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call(__func__, [&] {
    const auto asked = stream_of(stream);
    if (const cudaError_t error = check_query(*asked); error != cudaSuccess) return error;
    return has_passed(end_of(asked)) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return call(__func__, [&] {
    return await(event_of(event), stream_of(stream), flags == cudaEventWaitExternal);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn, void* userData) {
  const auto run = [fn, userData, done = std::shared_ptr<std::atomic<bool>>()]() mutable {
    if (!done) {
      done = std::make_shared<std::atomic<bool>>(false);
      call_back([fn, userData, done] {
        fn(userData);
        *done = true;
      });
    }
    return done->load();
  };
  return call(__func__, [&] { return submit(stream_of(stream), {.step = run}); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] {
    auto made = std::make_shared<Event>(Event{.device = current_device});
    *event = reinterpret_cast<cudaEvent_t>(made.get());
    gpu().events[*event] = std::move(made);
    ++gpu().counters.created;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { gpu().events.erase(event_of(event).get()); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&] { return record_by_handles(event, stream, cudaEventRecordDefault); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return call(__func__, [&] { return record_by_handles(event, stream, flags); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, [&] {
    const Event& asked = *event_of(event);
    if (const cudaError_t error = check_query(asked); error != cudaSuccess) return error;
    return has_passed(asked.mark) ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Mark mark;
  const cudaError_t error = call(__func__, [&] {
    mark = event_of(event)->mark;
    return check_query(*event_of(event));
  });
  if (error == cudaSuccess) wait_for(mark);
  return error;
}
