// Turns SIGTERM into a process's wish to leave its elastic job.
#pragma once

#include "control/failure_latch.hpp"
#include "membership/agent.hpp"

namespace cohort::detail::membership {

/// While the result lives, SIGTERM has `agent` ask to leave. It is null if the application handles
/// or ignores that signal.
[[nodiscard]] Registration leave_on_sigterm(Agent& agent);

/// In a child that a rank has forked: lets SIGTERM end the process again.
void forget_agent_for_sigterm() noexcept;

}  // namespace cohort::detail::membership
