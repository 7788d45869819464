// The parent's side of Parallel::run with nproc_per_node.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launch/launch.hpp"
#include "plugin/loader.hpp"

namespace cohort::detail {

class Spawner {
 public:
  /// Throws `Error` if these options cannot make a job on this backend.
  Spawner(const std::string& backend, Settings settings, const Launch& outer);

  /// Runs `body` in forks or, if `worker` names one, that worker in fresh copies of the program.
  /// Returns the encoded results in rank order. Throws `SpawnError`.
  [[nodiscard]] std::vector<std::string> run(const std::function<std::string(int)>& body,
                                             bool has_result, const std::string& worker,
                                             const std::string& arguments) const;

 private:
  std::string backend_;
  std::optional<Backend> own_world_;
  Settings settings_;
  NodePlan plan_;
};

/// Whether `nproc_per_node` asks for spawning, rather than describing the job that this process is
/// already a rank of. Throws `Error` if it does neither.
bool should_spawn(const Settings& settings, const Launch& launch);

}  // namespace cohort::detail
