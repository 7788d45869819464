// Who belongs to a communicator, and where they run.
#pragma once

#include <string>
#include <vector>

namespace cohort::detail {

struct Topology {
  /// `world_ranks` lists the members in their order, and `world_nodes` has every world rank's node.
  Topology(std::string name, std::vector<int> world_ranks, int own_world_rank,
           const std::vector<int>& world_nodes);

  static Topology world(int rank, const std::vector<int>& nodes);

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] bool is_world() const;
  [[nodiscard]] std::vector<int> ranks_on_node() const;

  std::string id;            ///< The same on all members, and on no other communicator of the job.
  std::vector<int> members;  ///< The world rank of each rank.
  std::vector<int> nodes;    ///< The node of each rank, numbered within this communicator.
  int rank = 0;
  int local_rank = 0;
  int local_size = 0;
  int node_count = 0;
};

}  // namespace cohort::detail
