// Hands calls on device memory to a backend that takes them as they are, with no staging.
#pragma once

#include <span>

#include "call/request.hpp"
#include "device/device_runtime.hpp"
#include "plugin/instance.hpp"

namespace cohort::detail {

/// The answer is the same on all ranks that agree on the call.
bool can_submit_directly(const Capabilities& backend, int ranks, const Request& request);

/// A backend broadcasts in place, so a root with a separate input first copies it to its output.
bool needs_root_copy(const Request& request);
void enqueue_root_copy(const DeviceRuntime& runtime, const Request& request, void* stream);

/// Submits the requests in their order, as one batch where the backend takes those. With
/// `wants_handle` it returns a stream-ordered backend's handle for all of them, or null if nothing
/// was enqueued.
void* submit_directly(const BackendInstance& instance, std::span<const Request* const> requests,
                      void* stream, std::int64_t timeout_ns, bool wants_handle);

}  // namespace cohort::detail
