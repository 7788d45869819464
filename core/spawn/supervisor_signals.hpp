// Catches the signals that a supervisor must act on, and queues them for its loop.
#pragma once

#include <optional>
#include <utility>

#include "os/fd.hpp"
#include "os/signals.hpp"

namespace cohort::detail {

/// It catches SIGINT, SIGTERM, SIGHUP and SIGQUIT unless they are ignored, and the signals of job
/// control unless the application handles those. Only one may exist at a time.
class SupervisorSignals {
 public:
  SupervisorSignals();

  /// Obeys a stop signal that is still pending, and sends this process a SIGCHLD, since the
  /// application's own children may have ended while its handler was replaced.
  ~SupervisorSignals();

  /// Queues this signal too, unless it is ignored.
  void also_catch(int signal);

  /// Becomes readable when a signal has come or a child has changed its state.
  [[nodiscard]] int fd() const { return queue_.first.get(); }

  /// The next signal in the queue, other than SIGCHLD and those of job control. Never waits.
  std::optional<int> next();

  /// The signal with which this process has been asked to stop, as by Ctrl-Z, or 0. It is SIGSTOP
  /// unless it came from the terminal.
  [[nodiscard]] static int pending_stop();

  /// Stops this process until it is continued, if a stop is still pending.
  static void obey_pending_stop();

  /// Puts the application's handlers back and closes the queue. A forked child may call it.
  void release() noexcept;

 private:
  std::pair<Fd, Fd> queue_;  ///< The handlers write each signal's number to the second socket.
  SignalHandlers handlers_;
};

}  // namespace cohort::detail
