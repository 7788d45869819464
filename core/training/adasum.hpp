// Horovod's adaptive summation of gradients.
#pragma once

#include <cstddef>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

/// Collective. Replaces `data`, which is floating-point host memory, by the ranks' adaptive sum.
/// Its tensors start at `starts`, ascending from 0, and are combined one by one:
///
///     adasum(a, b) = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b
///
/// Ranks pair up as 0 with 1 and 2 with 3, then those results, and so on. One without a partner
/// moves up as it is.
void adasum(const Communicator& comm, Buffer data, const std::vector<std::size_t>& starts,
            const CallOptions& options);

}  // namespace cohort::detail
