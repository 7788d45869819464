// Spawning: runs a function, or a fresh copy of this program, in one new process for each rank of
// this node, and collects what each of them sends back.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launch/launch.hpp"
#include "plugin/loader.hpp"

namespace cohort::detail {

/// The listening sockets that a worker inherits, and must close. One that it lacks is -1.
struct WorkerSockets {
  int server = -1;  ///< For rank 0 of a one-node job: where the other ranks will connect.
  int stub = -1;    ///< Under an MPI launcher: the argument for `adopt_stub_environment`.
};

/// What the workers run. Each must end by calling `SupervisorLink::send_result`.
struct WorkerProgram {
  /// Runs in a fork of this process, and returns the exit status.
  std::function<int(WorkerSockets)> body{};
  /// Without a `body`, each worker is a fresh copy of this program, and gets these bytes from
  /// `receive_worker_task`.
  std::string task{};
};

/// Unless it is empty, the command that starts a fresh copy, in place of this process's own.
std::vector<std::string>& chosen_worker_command();

/// Starts the workers of `plan`, waits for their end, and returns their results by local rank. If
/// `mpi_backend` is given, its launcher runs beside them, so that they can start MPI. Throws
/// `SpawnError` with the first cause if the job fails. Of an elastic job it returns those of the
/// workers that remain, and throws `LeftJob` if all have left.
std::vector<std::string> spawn_workers(const WorkerProgram& program, NodePlan plan,
                                       const Settings& settings,
                                       const std::optional<Backend>& mpi_backend);

/// In a fresh copy that `spawn_workers` has started: moves to the parent's working directory, and
/// returns the task and the sockets. In any other process it returns nothing.
std::optional<std::pair<std::string, WorkerSockets>> receive_worker_task();

}  // namespace cohort::detail
