// How a scope is set up. docs/settings.md lists every setting and its COHORT_* variable.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "cohort/types.hpp"

namespace cohort {

/// What is left unset comes from its `COHORT_*` variable, then from the launcher.
struct Options {
  std::optional<int> nproc_per_node{};       ///< Spawn so many workers. Unset: join a job.
  std::optional<int> nnodes{};               ///< The number of nodes that spawn.
  std::optional<int> node_rank{};            ///< This node's index among them.
  std::optional<std::string> master_addr{};  ///< The host of rank 0.
  std::optional<int> master_port{};          ///< The port on which rank 0 listens.
  std::optional<std::string> init_method{};  ///< `env://`, `tcp://HOST:PORT` or `file:///PATH`.
  std::optional<Seconds> timeout{};          ///< For each call; 30 minutes by default.

  /// Any other setting by name, a backend's too: `{{"checks", "off"}}`. An unknown name is an
  /// error.
  std::map<std::string, std::string> settings{};
};

}  // namespace cohort
