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
  void install(int signal, void (*handler)(int));

  /// Puts the previous handlers back. A forked child may call it.
  void restore() const noexcept;

  static bool is_ignored(int signal) noexcept;

 private:
  std::map<int, struct sigaction> previous_;
};

/// "SIGKILL"
std::string name_signal(int signal);

}  // namespace cohort::detail
