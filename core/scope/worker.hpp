// What runs in a spawned worker, forked or re-executed.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace cohort::detail {

/// All that a worker needs to know beyond its variables.
struct WorkerTask {
  std::string backend;
  std::map<std::string, std::string> settings;
  int listener = -1;             ///< For rank 0 of a one-node job: where its server listens.
  int stub_listener = -1;        ///< Under an external launcher: where its stub calls.
  bool gathers_results = false;  ///< On several nodes, each parent needs the others' results too.
  std::string worker{};          ///< The `Worker` to re-execute, and its arguments.
  std::string arguments{};
  std::string folder{};  ///< The parent's working directory, for a re-executed worker to move to.
};

/// Set in a process that is to run a `Worker` instead of `main`.
inline constexpr const char* worker_variable = "COHORT_WORKER";

std::string encode_task(const WorkerTask& task);

/// Joins the job, runs the body, leaves, and sends the result. Returns the exit status.
int run_worker(const WorkerTask& task, const std::function<std::string(int)>& body) noexcept;

/// Throws `Error` unless a fresh copy of this program would find the worker.
void check_worker_can_start(const std::string& name);

}  // namespace cohort::detail
