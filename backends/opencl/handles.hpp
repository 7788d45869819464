// Owners of OpenCL's handles, and its error codes as exceptions.
#pragma once

#include <CL/cl.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace cohort::opencl {

inline std::string describe(cl_int code) {
  std::string number = "OpenCL error " + std::to_string(code);
  switch (code) {
    case CL_MEM_OBJECT_ALLOCATION_FAILURE:
    case CL_OUT_OF_RESOURCES:
      return number + " (the device is out of resources)";
    case CL_OUT_OF_HOST_MEMORY:
      return number + " (the host is out of memory)";
    case CL_INVALID_VALUE:
      return number + " (a pointer or another argument is invalid)";
    case CL_INVALID_CONTEXT:
      return number + " (an object belongs to another context)";
    case CL_INVALID_COMMAND_QUEUE:
      return number + " (the stream is not a command queue)";
    default:
      return number;
  }
}

inline void check(cl_int code, const char* function) {
  if (code != CL_SUCCESS) throw std::runtime_error(function + (" failed with " + describe(code)));
}

struct Release {
  void operator()(cl_context context) const noexcept { clReleaseContext(context); }
  void operator()(cl_command_queue queue) const noexcept { clReleaseCommandQueue(queue); }
  void operator()(cl_event event) const noexcept { clReleaseEvent(event); }
};

using Context = std::unique_ptr<std::remove_pointer_t<cl_context>, Release>;
using Queue = std::unique_ptr<std::remove_pointer_t<cl_command_queue>, Release>;
using Event = std::shared_ptr<std::remove_pointer_t<cl_event>>;

/// CL_COMPLETE, a positive number until then, or a negative error code.
inline cl_int status_of(const Event& event) {
  cl_int status = CL_COMPLETE;
  check(clGetEventInfo(event.get(), CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status,
                       nullptr),
        "clGetEventInfo");
  return status;
}

/// Throws if the work before the event has failed.
inline bool is_complete(const Event& event) {
  const cl_int status = status_of(event);
  if (status >= 0) return status == CL_COMPLETE;
  throw std::runtime_error("earlier work on a command queue failed with " + describe(status));
}

/// An event for the present end of the queue. The queue is flushed, since OpenCL need not start
/// work before that, and another queue could otherwise wait for the event forever.
inline Event mark(cl_command_queue queue) {
  cl_event handle = nullptr;
  check(clEnqueueMarkerWithWaitList(queue, 0, nullptr, &handle), "clEnqueueMarkerWithWaitList");
  Event event(handle, Release{});
  check(clFlush(queue), "clFlush");
  return event;
}

/// Makes later work on the queue wait for the event. Returns the event of that wait, which is null
/// if none was needed.
inline Event order_after(const Event& event, cl_command_queue queue) {
  if (is_complete(event)) return nullptr;
  cl_event awaited = event.get();
  cl_event barrier = nullptr;
  check(clEnqueueBarrierWithWaitList(queue, 1, &awaited, &barrier), "clEnqueueBarrierWithWaitList");
  return {barrier, Release{}};
}

}  // namespace cohort::opencl
