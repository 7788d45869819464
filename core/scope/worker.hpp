// The workers' side of a scope that spawns: each one joins the job, runs the user's function,
// leaves, and sends its result or the cause of its failure to the parent.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <tuple>

#include "spawn/spawn.hpp"

namespace cohort::detail {

/// What a worker needs to know besides its rank, which is in its environment variables.
struct WorkerTask {
  std::string backend;
  std::map<std::string, std::string> settings;
  /// Whether each worker returns the results of all ranks, as the parents on several nodes need.
  bool gathers_results = false;
  std::string worker_name;  ///< The name of the `Worker` to run in a fresh copy of the program.
  std::string arguments;

  auto fields() { return std::tie(backend, settings, gathers_results, worker_name, arguments); }
};

/// The whole life of a worker, around `body`, which takes the local rank. Returns the exit status.
int run_worker(const WorkerTask& task, WorkerSockets sockets,
               const std::function<std::string(int)>& body) noexcept;

/// Throws `Error` unless a fresh copy of this program would find the `Worker` of this name.
void check_worker_can_start(const std::string& name);

}  // namespace cohort::detail
