#include "os/signals.hpp"

#include <utility>

#include "os/system.hpp"

namespace cohort::detail {

void SignalHandlers::install(int signal, void (*handler)(int, siginfo_t*, void*)) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  struct sigaction previous{};
  if (::sigaction(signal, &action, &previous) != 0)
    throw_errno("cannot handle " + name_signal(signal));
  previous_.emplace(signal, previous);
}

void SignalHandlers::restore() noexcept {
  // Setting an action again could discard a signal that is pending by now.
  if (std::exchange(is_restored_, true)) return;
  for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
}

sighandler_t handler_of(int signal) noexcept {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 ? action.sa_handler : SIG_DFL;
}

bool set_signal_blocked(int signal, bool blocked) noexcept {
  sigset_t only;
  sigset_t previous;
  sigemptyset(&only);
  sigaddset(&only, signal);
  ::pthread_sigmask(blocked ? SIG_BLOCK : SIG_UNBLOCK, &only, &previous);
  return sigismember(&previous, signal) == 1;
}

void stop_this_process(int signal) noexcept {
  struct sigaction stop{};
  struct sigaction previous{};
  stop.sa_handler = SIG_DFL;
  const bool is_catchable = ::sigaction(signal, &stop, &previous) == 0;
  const bool was_blocked = set_signal_blocked(signal, false);
  std::raise(signal);
  set_signal_blocked(signal, was_blocked);
  if (is_catchable) ::sigaction(signal, &previous, nullptr);
}

std::string name_signal(int signal) {
  static const std::map<int, const char*> names{
      {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"}, {SIGILL, "SIGILL"},
      {SIGTRAP, "SIGTRAP"}, {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
      {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"}, {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"},
      {SIGPIPE, "SIGPIPE"}, {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"}, {SIGSTOP, "SIGSTOP"},
      {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGSYS, "SIGSYS"}};
  const auto name = names.find(signal);
  return name != names.end() ? name->second : "signal " + std::to_string(signal);
}

}  // namespace cohort::detail
