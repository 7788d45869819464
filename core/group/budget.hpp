// Decides whether the ranks' machines can hold what `allocate` asks for. The kernel grants memory
// that it does not have, and kills a process only when that memory is touched.
#pragma once

#include <span>
#include <string>

#include "os/capacity.hpp"

namespace cohort::detail {

/// One rank's part in an `allocate`.
struct MemoryDemand {
  std::uint64_t wanted = 0;
  std::uint64_t held = 0;  ///< From earlier calls on any communicator, touched or not.
};

/// Reading the bounds costs more than a small allocation, so they are read only when some rank's
/// total passes another MiB.
bool needs_bounds(std::span<const MemoryDemand> demands);

/// The bound that the demands exceed and the remedy, or nothing. Each argument has one entry for
/// each rank of a group; `members` are their world ranks.
std::string find_shortage(std::span<const MemoryDemand> demands,
                          std::span<const std::array<MemoryBound, 2>> bounds,
                          std::span<const int> nodes, std::span<const int> members);

}  // namespace cohort::detail
