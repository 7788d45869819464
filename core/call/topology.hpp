// Where this rank runs, and which ranks belong to each of its communicators.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cohort::detail {

/// The id of the world, and the first part of every group's.
inline constexpr std::string_view world_id = "world";

/// This rank's position in its job. The default is a world of one.
struct Placement {
  int rank = 0;
  std::vector<int> nodes{0};  ///< The node of each world rank.
  int local_rank = 0;         ///< As the launcher numbers this node's ranks.
  /// What GPUs are assigned by. It is `local_rank`, except that it stays when an elastic job
  /// regroups.
  int device_rank = 0;
  bool is_oversubscribed = false;     ///< This node has more ranks than CPUs.
  std::string address = "127.0.0.1";  ///< Where the other ranks can reach this node.
  std::string launcher = "none";

  [[nodiscard]] int world_size() const { return static_cast<int>(nodes.size()); }
};

/// The members of one communicator.
struct Topology {
  /// `world_ranks` lists the members in their order, and includes this rank.
  Topology(std::string name, std::vector<int> world_ranks, const Placement& placement);

  static Topology world(const Placement& placement);

  /// Some of these members, given by their ranks here.
  [[nodiscard]] Topology select(std::string name, std::vector<int> ranks,
                                const Placement& placement) const;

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
