// From the flags to each worker's command, variables and CPUs.
#pragma once

#include <string>
#include <vector>

#include "launch/launch.hpp"
#include "run/flags.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::cli {

class Workers {
 public:
  /// `outer` is this process's environment. Throws an `Error` that names a bad flag.
  Workers(const Flags& flags, detail::Environment outer, int max_restarts);

  /// The workers of one attempt, by local rank.
  [[nodiscard]] std::vector<detail::WorkerSpec> describe(const detail::NodePlan& plan,
                                                         const detail::Settings& settings) const;

 private:
  detail::Environment outer_;
  std::vector<std::string> command_;
  detail::Environment common_;  ///< What all get, beside their places in the job.
  bool has_virtual_local_ranks_;
};

}  // namespace cohort::cli
