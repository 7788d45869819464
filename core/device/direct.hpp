// Hands calls on GPU memory to a backend that takes them as they are, with no staging.
#pragma once

#include "call/request.hpp"
#include "plugin/instance.hpp"

namespace cohort::detail {

/// The answer is the same on all ranks that agree on the call.
bool can_submit_directly(const Capabilities& backend, int ranks, const Request& request);

/// A backend broadcasts in place, so a root with a separate input first copies it to its output.
bool needs_root_copy(const Request& request);
void enqueue_root_copy(const Request& request, void* stream);

/// Returns a stream-ordered backend's handle for the call, or null if nothing was enqueued.
void* submit_directly(const BackendInstance& instance, const Request& request, void* stream,
                      std::int64_t timeout_ns);

}  // namespace cohort::detail
