// Checks a call's arguments before anything is sent, and works out its signature.
#pragma once

#include "call/request.hpp"

namespace cohort::detail {

/// Whether two of the buffers share memory.
bool any_overlap(std::span<const Buffer> buffers);

/// Throws an `Error` for bad arguments. Otherwise it empties the buffers that this rank does not
/// use, gives both buffers the call's type and device, and fills in `signature` and `block`.
void validate(Request& request, int rank, int size);

/// For the validated halves of a send_recv. Throws an `Error` if they overlap, or if only one of
/// them names this rank itself.
void validate_pair(const Request& send, const Request& recv, int rank);

/// Validates each call of a batch. It also throws if they are on different devices, or one touches
/// what another writes. The signatures then tell how the collectives are batched.
void validate_batch(std::span<Request* const> calls, int rank, int size);

}  // namespace cohort::detail
