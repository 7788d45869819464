// What a spawn or `cohort run` tells a worker about an elastic job, beyond its rank.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "os/environment.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

/// Holds `ElasticLaunch::text`.
inline constexpr const char* elastic_variable = "COHORT_RUN_ELASTIC";

struct ElasticLaunch {
  // These are set under --nnodes=MIN:MAX, which makes a job elastic by itself.

  std::optional<Endpoint> door{};  ///< Where the nodes have met, and where later ones will come.
  int min_ranks = 0;               ///< Counts if the setting is not given.
  int max_nodes = 0;
  std::string node{};  ///< Names this node, whose number may be another's too.

  bool is_newcomer = false;          ///< The job runs already.
  int replacements = 0;              ///< How many this node has started, with this worker.
  std::vector<Endpoint> contacts{};  ///< Where some of the job's ranks listen.

  /// Words of the form NAME=VALUE. `cohort run` may be of another release than its workers'
  /// library, so a name keeps its meaning, and `parse` ignores a word that it does not understand.
  [[nodiscard]] std::string text() const;
  static ElasticLaunch parse(const std::string& text);
};

}  // namespace cohort::detail
