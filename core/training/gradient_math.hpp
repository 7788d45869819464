// Arithmetic on gradients in host memory, beyond a plain reduction.
#pragma once

#include <cstddef>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

/// Fills `data` with the value that `op` can combine with any other without changing it.
void fill_with_identity(Buffer data, Op op);

/// Rounds `scale` times each float32 or float64 of `in` to the 16-bit type of `out`.
void compress(Buffer in, Buffer out, double scale);

/// Widens 16-bit floats again.
void expand(Buffer in, Buffer out);

/// Collective. Replaces the floating-point `data` by the ranks' adaptive sum, as in Horovod.
/// Its tensors start at `starts`, ascending from 0, and are combined one by one:
///
///     adasum(a, b) = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b
///
/// Ranks pair up as 0 with 1 and 2 with 3, then those results, and so on. One without a partner
/// moves up as it is.
void adasum(const Communicator& comm, Buffer data, const std::vector<std::size_t>& starts,
            const CallOptions& options);

}  // namespace cohort::detail
