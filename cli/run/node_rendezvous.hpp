// The rendezvous of the `cohort run` processes on several nodes. It gives each its node rank and
// the master's address, when no flag does.
#pragma once

#include <optional>
#include <string>

#include "launch/launch.hpp"

namespace cohort::cli {

struct NodeRendezvous {
  /// The first node that can bind this address serves the rendezvous, and the others connect to it.
  detail::Endpoint endpoint;
  /// If set, it decides whether this node serves. An address that is forwarded cannot be bound.
  std::optional<bool> is_server;
  /// Orders the nodes. Among those that want the same, the server is first and the rest go by name.
  std::optional<int> wanted_node_rank;
  /// The master's address, should this become node 0. If empty, it is the address from which this
  /// node reaches the server.
  std::string own_address;
  /// The master's port, should this become node 0. 0 means any free port.
  int master_port = 0;
  /// Set for an elastic job, which starts with at least so many nodes, once no more have come for
  /// `last_call`. Those that come later join it while it runs.
  std::optional<int> least_nodes;
  Seconds last_call{3};
  /// At a restart of an elastic job: how many ranks it had when this node last took part. The
  /// others may have gone on out of reach, so it starts afresh only if most of those ranks' nodes
  /// restart.
  int former_size = 0;
};

/// What nodes prove to each other, and in an elastic job what their workers do.
std::string token_of_nodes(const detail::NodePlan& plan, const detail::Settings& settings);

/// Waits for up to `plan.nnodes` nodes with the same `plan.job_id`, which may differ in their
/// counts of processes, and completes the plan. Throws `Error`, or `TimeoutError` at the setting
/// `startup_timeout`.
detail::NodePlan join_node_rendezvous(const NodeRendezvous& rendezvous, detail::NodePlan plan,
                                      const detail::Settings& settings);

}  // namespace cohort::cli
