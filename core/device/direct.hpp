// Calls on device buffers that the backend takes as they are.
#pragma once

#include <optional>
#include <vector>

#include "call/request.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// Whether the backend can. The answer is the same on all ranks that agree on the call.
bool can_submit_directly(const Transport& transport, const Request& request);

/// A broadcast works in place, so this enqueues the root's copy to its output. It must precede
/// `submit_directly`.
void copy_to_output(const Request& request, void* stream);

/// Returns the request of a stream-ordered backend, or null if the call was empty.
void* submit_directly(const Transport& transport, const Request& request, void* stream,
                      std::int64_t timeout_ns);

}  // namespace cohort::detail
