// Handling, blocking and naming signals.
#pragma once

#include <csignal>
#include <map>
#include <string>

namespace cohort::detail {

/// Signal handlers that last as long as this object.
class SignalHandlers {
 public:
  SignalHandlers() = default;
  SignalHandlers(const SignalHandlers&) = delete;
  SignalHandlers& operator=(const SignalHandlers&) = delete;
  ~SignalHandlers() { restore(); }

  /// Throws `Error` for a signal that cannot be caught.
  void install(int signal, void (*handler)(int, siginfo_t*, void*));

  /// Puts the previous handlers back, unless it has already. A forked child may call it.
  void restore() noexcept;

 private:
  std::map<int, struct sigaction> previous_;
  bool is_restored_ = false;
};

/// The signal's present handler, or SIG_IGN or SIG_DFL. An invalid number gives SIG_DFL.
sighandler_t handler_of(int signal) noexcept;

/// Blocks or unblocks one signal in the calling thread. Returns whether it was blocked before.
bool set_signal_blocked(int signal, bool blocked) noexcept;

/// Takes the default action of a stop signal, whatever its handler, and returns once the process
/// has been continued. The kernel ignores all but SIGSTOP where no shell could continue it.
void stop_this_process(int signal) noexcept;

/// Such as "SIGKILL", or "signal 34".
std::string name_signal(int signal);

}  // namespace cohort::detail
