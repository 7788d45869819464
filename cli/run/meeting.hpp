// Where the `cohort run` of each node learns its index and the master, when no flag gives them.
#pragma once

#include <optional>
#include <string>

#include "launch/launch.hpp"

namespace cohort::cli {

struct Meeting {
  /// The first node that finds this address to be its own hosts the meeting, and the others call.
  detail::Endpoint endpoint;
  /// Overrules that test, for an address that reaches the node by a detour.
  std::optional<bool> is_host;
  /// Orders the nodes. Those that ask for the same are ordered by name, with the host first.
  std::optional<int> wanted_node_rank;
  /// For the others, should this be node 0. Empty for the address from which it reaches the host.
  std::string own_address;
  /// Likewise. 0 for any free port.
  int master_port = 0;
};

/// Waits for all `plan.nnodes` nodes with the same `plan.job_id`, which may differ in their counts
/// of processes, and completes the plan. Throws `Error`, or `TimeoutError` at the setting
/// `startup_timeout`.
detail::NodePlan meet_other_nodes(const Meeting& meeting, detail::NodePlan plan,
                                  const detail::Settings& settings);

}  // namespace cohort::cli
