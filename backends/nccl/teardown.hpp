// The detached threads that destroy and abort communicators. Those calls wait for the whole GPU,
// for the other ranks of the node and for live CUDA graphs, so no caller makes them itself.
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "backends/nccl/live_graphs.hpp"

namespace cohort::nccl {

/// Runs `work`, which must not throw, on a new thread. `graphs` are those that can hold it up. If
/// there is no thread to be had, the next `wait_for_teardowns` runs it instead.
void start_teardown(std::shared_ptr<const LiveGraphs> graphs, const std::function<void()>& work);

/// For such work: sleeps until the graphs are gone. Returns false if the process has begun to exit
/// by then, since it is too late to call CUDA.
bool outlive(const LiveGraphs& graphs);

/// What a wait for teardowns has left running.
enum class Unfinished {
  nothing,
  held_by_own_graphs,
  /// The communicator has been in a graph, which another rank may not have destroyed yet.
  maybe_held_by_other_graphs,
  timed_out,
};

/// Waits for the teardowns that have started since the last wait, but not for those that graphs
/// hold up. It calls `check`, which may throw, while it waits.
Unfinished wait_for_teardowns(std::chrono::nanoseconds timeout, const std::function<void()>& check);

}  // namespace cohort::nccl
