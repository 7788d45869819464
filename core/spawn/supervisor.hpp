// Starts a node's workers and sees all of them to their end. Spawn and `cohort run` share it.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "os/environment.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// One process to start: `body` in a fork, or else `command`, which never passes through a shell.
struct Child {
  int rank = 0;
  std::function<int()> body{};  ///< Returns the exit status.
  std::vector<std::string> command{};
  Environment environment{};  ///< Set on top of this process's variables.
  int output = -1;            ///< Replaces standard output, if set.
  int errors = -1;            ///< Replaces standard error, if set.
  /// Gives it a session of its own, so that a signal which is passed on reaches its children too,
  /// as a wrapper script needs. Without one it shares this process's terminal.
  bool own_session = false;
  /// Sent to it at the start; a re-executed worker reads its task from this.
  std::string task{};
  /// Descriptors that `command` inherits though they are close-on-exec.
  std::vector<int> keep{};
  /// Makes it a failure to exit, even with status 0, without having sent a result.
  bool owes_result = false;
  std::string folder{};  ///< Where `command` starts, if set and if it can be entered.
};

/// The first cause of a failed job.
struct JobFailure {
  int rank = -1;                ///< The rank at fault, which may be on another node; or -1.
  std::string message;          ///< Such as "rank 1 was killed by SIGSEGV".
  int exit_status = 1;          ///< Of the first worker here to fail, as a shell would give it.
  bool cannot_execute = false;  ///< The command could not be started, so no restart can help.
};

struct JobOutcome {
  std::optional<JobFailure> failure;
  /// The signal that asked this process to stop, if one did; it was passed on to the workers.
  int signal = 0;
  /// Whether any child was admitted to the job.
  bool has_joined = false;
  /// For each child, what it sent with `SupervisorLink::send_result`.
  std::vector<std::optional<std::string>> results;
};

/// While it lives it handles SIGINT, SIGTERM, SIGHUP and SIGQUIT, and passes them on. The workers
/// and their descendants stop and continue with this process, and none outlives this object or
/// this process. It uses no thread.
///
/// The job fails if a worker ends badly, stays stopped for longer than its timeout, reports that it
/// lost output, or exits while another is waiting for it to join.
class Supervisor {
 public:
  /// After a failure or SIGINT, workers have the setting `grace` between SIGTERM and SIGKILL. After
  /// a SIGTERM from outside, which they may take as a request to save and stop, they have
  /// `stop_grace`. `world_size` counts the ranks of all nodes. Throws `Error` at a resource limit.
  Supervisor(const Settings& settings, int world_size);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  ~Supervisor();

  /// Throws `Error` if the process cannot be made. A command that cannot be executed is a failure
  /// with status 127.
  void start(const Child& child);

  /// Also passes on this signal, such as SIGUSR1, without taking it as a request to stop.
  void forward(int signal);

  /// During `wait`, calls `on_readable` whenever `fd` is readable or closed, until it returns
  /// false.
  void watch(int fd, std::function<bool()> on_readable);

  /// Ends the job for a cause that no worker will report.
  void fail(JobFailure failure);

  /// Returns when every worker has ended. Watched descriptors may still hold unread data.
  JobOutcome wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cohort::detail
