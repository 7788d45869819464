#include "spawn/signals.hpp"

#include <cstring>

#include "util/system.hpp"

namespace cohort::detail {

void SignalHandlers::install(int signal, void (*handler)(int)) {
  struct sigaction action{};
  struct sigaction previous{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  if (::sigaction(signal, &action, &previous) != 0)
    throw_errno("cannot handle " + name_signal(signal));
  previous_.emplace(signal, previous);
}

void SignalHandlers::restore() const noexcept {
  for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
}

bool SignalHandlers::is_ignored(int signal) noexcept {
  struct sigaction action{};
  return ::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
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
