// Finds and ends every process that stems from a supervisor's workers.
//
// A process group or a session loses a child that calls setsid. A subreaper cannot tell a worker's
// orphans from the application's own, and a variable does not show in /proc after a plain fork. So
// the workers carry a mark that fork, exec and setsid all keep, and that others can read: a random,
// very large soft limit on file locks, a resource that Linux has not limited since version 2.4.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include "util/deadline.hpp"

namespace cohort::detail {

class Descendants {
 public:
  /// Starts the guard: a process that kills all marked ones if this process dies, even by SIGKILL.
  /// Throws `Error` if it cannot.
  Descendants();
  Descendants(const Descendants&) = delete;
  Descendants& operator=(const Descendants&) = delete;

  /// Kills all marked processes and the guard, and waits until they have ended.
  ~Descendants();

  /// Marks the calling process, which is a new worker, and with it all that it will start.
  void mark_this_process() const noexcept;

  [[nodiscard]] bool includes(pid_t pid) const noexcept;

  /// Signals all marked processes that are not in the process group `spared`. Returns how many of
  /// them had not ended yet.
  int send_signal(int signal, pid_t spared = -1) const noexcept;

 private:
  [[nodiscard]] bool may_exist() const noexcept;
  void kill_all() const noexcept;
  [[noreturn]] void guard(pid_t parent) const noexcept;

  rlim_t mark_;
  Deadline started_ = Clock::now();
  pid_t guard_ = -1;
};

}  // namespace cohort::detail
