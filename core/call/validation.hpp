// Checks a call's arguments before anything is sent, and works out its signature.
#pragma once

#include "call/request.hpp"

namespace cohort::detail {

/// Throws an `Error` for bad arguments. Otherwise it empties the buffers that this rank does not
/// use, gives both buffers the call's type and device, and fills in `signature` and `block`.
void validate(Request& request, int rank, int size);

/// For the validated halves of a send_recv. Throws an `Error` if they overlap, or if only one of
/// them names this rank itself.
void validate_pair(const Request& send, const Request& recv, int rank);

}  // namespace cohort::detail
