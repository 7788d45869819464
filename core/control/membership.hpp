// Which ranks make up a job, and where they run.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace cohort::detail {

/// The server makes it once, when all ranks have arrived, and every rank holds it as const. A job
/// that changes its ranks makes a new one of the next generation. What changes while the ranks run,
/// such as their connections and their calls, is in `RankView`.
struct Membership {
  std::uint64_t generation = 0;
  int server_rank = 0;           ///< The rank in whose process the control plane's server runs.
  std::string server_address{};  ///< Where another node reached the server. Empty on one node.
  std::vector<int> nodes{};      ///< Of each rank. Nodes are numbered in the order of their ranks.
  std::vector<std::string> hostnames{};     ///< Of each node.
  std::vector<int> oversubscribed_nodes{};  ///< Those with more ranks than CPUs.
  /// Those on which the launcher has given two ranks the same local rank.
  std::vector<int> nodes_with_repeated_local_ranks{};
  std::vector<std::string> backends{};  ///< Those that all ranks can run.

  auto fields() {
    return std::tie(generation, server_rank, server_address, nodes, hostnames, oversubscribed_nodes,
                    nodes_with_repeated_local_ranks, backends);
  }

  /// The ranks on the same node as `rank`, ascending and with `rank` among them.
  [[nodiscard]] std::vector<int> ranks_beside(int rank) const {
    std::vector<int> ranks;
    for (std::size_t other = 0; other < nodes.size(); ++other) {
      if (nodes[other] == nodes.at(rank)) ranks.push_back(static_cast<int>(other));
    }
    return ranks;
  }
};

/// The rank that prints what the server cannot: the lowest one that does not run the server.
constexpr int deputy_of(int server_rank) { return server_rank == 0 ? 1 : 0; }

}  // namespace cohort::detail
