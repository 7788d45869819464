// The options of `Parallel`, `spawn` and `initialize`. docs/settings.md lists every setting and its
// COHORT_* variable.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "cohort/types.hpp"

namespace cohort {

/// An option that is left unset is taken from its `COHORT_*` variable, or else from the launcher.
struct Options {
  std::optional<int> nproc_per_node{};       ///< How many workers to spawn. If unset, join a job.
  std::optional<int> nnodes{};               ///< The number of nodes that spawn.
  std::optional<int> node_rank{};            ///< This node's index among them.
  std::optional<std::string> master_addr{};  ///< The hostname or address of rank 0's node.
  std::optional<int> master_port{};          ///< The port on which rank 0 listens.
  std::optional<std::string> init_method{};  ///< `env://`, `tcp://HOST:PORT` or `file:///PATH`.
  std::optional<Seconds> timeout{};          ///< For each call; 30 minutes by default.

  /// Any other setting by name, including a backend's own, as in `{{"checks", "off"}}`. An unknown
  /// name is an `Error`.
  std::map<std::string, std::string> settings{};
};

}  // namespace cohort
