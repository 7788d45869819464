// Arranges the ranks in a grid, with a group along each of its axes.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cohort/world.hpp"

namespace cohort {

/// One axis of a `RankGrid`.
struct GridAxis {
  std::string name;
  int size = -1;  ///< One axis may have -1, and then takes the ranks that the others leave.
};

/// The ranks in row-major order, so that neighbours along the last axis have neighbouring ranks,
/// and mostly share a node. In `RankGrid({{"data"}, {"tensor", 2}})` on four ranks, the groups
/// "tensor" are {0, 1} and {2, 3}, and the groups "data" are {0, 2} and {1, 3}.
class COHORT_API RankGrid {
 public:
  /// Collective. Throws `Error` unless the names are distinct and the sizes multiply to the number
  /// of ranks, and `MismatchError` if the ranks' axes differ.
  explicit RankGrid(const std::vector<GridAxis>& axes, const Communicator& comm = world(),
                    const CallOptions& options = {});

  /// Not collective. The ranks that differ from this one only along this axis. Its `get_rank()` is
  /// this rank's coordinate. Throws `Error` for a name that the grid does not have.
  [[nodiscard]] const Communicator& operator[](std::string_view name) const;

 private:
  std::vector<std::pair<std::string, Communicator>> groups_;
};

}  // namespace cohort
