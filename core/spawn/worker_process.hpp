// One worker as its supervisor sees it: the process, and what it has sent on its link, the
// socket whose other end is a `SupervisorLink`.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "control/supervisor_link.hpp"
#include "os/fd.hpp"
#include "os/frames.hpp"

namespace cohort::detail {

struct WorkerProcess {
  int rank;
  int world_size;
  pid_t pid;
  bool own_session;
  bool must_send_result;
  Fd link;
  /// These are the supervisor's settings until the worker joins a scope and sends its own.
  Seconds stall_warning;
  Seconds timeout;

  FrameReader input{SIZE_MAX};  ///< A worker checks the size of its result itself.
  Failure cause{};              ///< What the worker blames if it ends badly, or an empty message.
  std::optional<std::string> result{};
  std::optional<std::string> lost_output{};
  bool cannot_execute = false;

  /// The process that last joined as this rank. Under a wrapper script it is not `pid`.
  pid_t rank_pid = -1;
  /// How many scopes that span the whole job it has been admitted to.
  int scopes_joined = 0;
  /// While it is joining another such scope: the number of that scope, counted from 0.
  std::optional<int> joining{};

  std::optional<int> status{};   ///< As from waitpid, once it has ended.
  bool was_told_to_end = false;  ///< If so, its own end is a consequence and not a cause.
  Seconds stopped_for{0};
  bool is_past_warning = false;  ///< Whether `stopped_for` had reached `stall_warning` already.

  // Only in an elastic job, where `rank` follows the generation.
  int first_rank = rank;  ///< The one that it was started with.
  LinkElastic elastic{};
  bool has_reported_standing = false;
  bool has_ended_a_run = false;  ///< Its standing has been `done`, if only for a moment.
  Seconds dropped_for{0};
  std::optional<std::string> kill_reason{};  ///< Set once the supervisor has killed it alone.

  [[nodiscard]] bool has_failed() const;
  [[nodiscard]] bool is_wrapper() const { return rank_pid >= 0 && rank_pid != pid; }

  /// For a worker that has ended: its status as a shell gives it, but never 0, and how it ended.
  [[nodiscard]] int exit_status() const;
  [[nodiscard]] std::string describe_end() const;

  void send_signal(int signal) const;

  /// Takes in all that has arrived, without waiting.
  void read_link();

  /// Collects the status, with options as for waitid. Returns true if the worker has just ended.
  bool reap(int options);
};

}  // namespace cohort::detail
