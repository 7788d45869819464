// Finds and ends every process that stems from a supervisor's workers.
//
// A process group or a session loses a child that calls setsid. A subreaper cannot tell a worker's
// orphans from the application's own, and a variable does not show in /proc after a plain fork. So
// the workers carry a mark that fork, exec and setsid all keep, and that others can read: a random,
// very large soft limit on file locks, a resource that Linux has not limited since version 2.4.
// Where a hard limit forbids that, the limit on real-time CPU time carries the mark.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <optional>

#include "os/deadline.hpp"

namespace cohort::detail {

class Descendants {
 public:
  /// Starts the guard, a process that kills all marked ones if this process dies, even by SIGKILL.
  /// Throws `Error` if it cannot.
  Descendants();
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;

  /// Kills all marked processes and the guard, and waits until they have ended.
  ~Descendants();

  /// False if hard limits leave no room for the mark, so that no process is ever found.
  [[nodiscard]] bool can_mark() const { return resource_.has_value(); }

  /// Marks the calling process, which is a new worker, and with it all that it will start.
  void mark_this_process() const noexcept { set_mark(mark_); }

  [[nodiscard]] bool includes(pid_t pid) const noexcept { return mark_of(pid) == mark_; }

  /// Signals all marked processes, and those of the jobs that they supervise in turn, except in the
  /// process group `spared`.
  void signal_with_nested_jobs(int signal, pid_t spared = -1) const;

  /// Waits up to `timeout` for all marked processes to end. Returns how many have not.
  int await_end(Seconds timeout);

 private:
  void set_mark(rlim_t mark) const noexcept;
  [[nodiscard]] rlim_t mark_of(pid_t pid) const noexcept;
  [[nodiscard]] int repeat_signal(int signal, Seconds timeout) const noexcept;
  [[nodiscard]] bool may_exist() const noexcept;
  void kill_all() const noexcept;
  [[noreturn]] void guard(pid_t parent) const noexcept;

  std::optional<decltype(RLIMIT_LOCKS)> resource_;
  rlim_t mark_;
  bool have_ended_ = false;
  Deadline started_ = Clock::now();
  pid_t guard_ = -1;
};

}  // namespace cohort::detail
