// Starts a program as a job in each of the ways that a user would.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "support/command.hpp"

namespace cohort::test {

enum class Start {
  spawned,
  /// Under mpirun for an MPI backend. Otherwise as separate processes with RANK and WORLD_SIZE,
  /// where nobody kills the survivors, so each has to find its own way out.
  launched,
  /// Under `cohort run`, which cannot start an MPI backend.
  supervised,
};

bool uses_mpi(const std::string& backend);

/// `transports()`, and `nccl` if its stand-in has been built.
std::vector<std::string> transports_and_nccl();

bool can_make_namespaces();

/// The command for fault_job, in which the rank `victim` misbehaves as `scenario` says.
Words fault_job(const std::string& backend, const std::string& scenario, int victim);

class RunningJob {
 public:
  /// `command[1]` is the backend. `redirections` are a shell's, such as "2>&-", for each process
  /// that this starts.
  RunningJob(const std::vector<std::string>& command, Start start, int ranks,
             Environment environment = {}, const std::string& redirections = "");

  /// The parent or the launcher, or else the given rank.
  Process& process(int rank = 0);

  /// Waits until the output of all ranks holds `text` so many times.
  bool wait_for_output(const std::string& text, int times);

  /// All processes' output, and their highest status. A `stopped` rank is killed once the others
  /// have ended. A file that the job leaves behind counts as a survivor.
  Ended wait(int stopped = -1);

  /// The same, and a missed deadline or a survivor fails the test.
  Ended finish(int stopped = -1);

 private:
  TempDir scratch_;
  std::list<Process> processes_;
};

}  // namespace cohort::test
