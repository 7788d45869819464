// The parent's side of a scope that spawns: it checks the options, chooses the backend, and hands
// `spawn_workers` a task for each run. The workers' side is in worker.hpp.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/launch.hpp"
#include "plugin/loader.hpp"

namespace cohort::detail {

/// Whether `nproc_per_node` asks for spawning, rather than describing the job that this process is
/// already a rank of. Throws `Error` if it does neither.
bool should_spawn(const Settings& settings, const Launch& launch);

class Spawner {
 public:
  /// `outer` describes this process. Throws `Error` if the settings cannot make a job on this
  /// backend.
  Spawner(const std::string& backend, Settings settings, const Launch& outer);

  /// Runs `body` in forks or, if `worker_name` names one, that `Worker` in fresh copies of the
  /// program. Returns the encoded results in rank order. Throws `SpawnError`.
  [[nodiscard]] std::vector<std::string> run(const std::function<std::string(int)>& body,
                                             bool has_result, const std::string& worker_name,
                                             const std::string& arguments) const;

 private:
  Settings settings_;
  NodePlan plan_;
  std::string backend_;                 ///< The name or path by which the workers load it.
  std::optional<Backend> mpi_backend_;  ///< The same backend, if it needs an MPI launcher.
};

}  // namespace cohort::detail
