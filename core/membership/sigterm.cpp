#include "membership/sigterm.hpp"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <memory>

#include "os/signals.hpp"

namespace cohort::detail::membership {
namespace {

std::atomic<Agent*> agent_for_sigterm = nullptr;

}  // namespace

Registration leave_on_sigterm(Agent& agent) {
  if (handler_of(SIGTERM) != SIG_DFL) return nullptr;
  agent_for_sigterm = &agent;
  auto handlers = std::make_shared<SignalHandlers>();
  handlers->install(SIGTERM, [](int signal, siginfo_t* /*info*/, void* /*context*/) {
    const int saved = errno;
    if (Agent* own = agent_for_sigterm) {
      own->request_leave();
    } else {
      // This is a child that the rank has forked.
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    }
    errno = saved;
  });
  return handlers;
}

void forget_agent_for_sigterm() noexcept { agent_for_sigterm = nullptr; }

}  // namespace cohort::detail::membership
