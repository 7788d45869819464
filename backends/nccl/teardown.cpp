// Keeps track of the threads that destroy and abort communicators.
#include "backends/nccl/teardown.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace cohort::nccl {
namespace {

using namespace std::chrono_literals;

// How long CUDA may take to report that a graph has been destroyed.
constexpr auto graph_report_time = 200ms;
// How long to wait for a teardown that another rank may hold up for good.
constexpr auto teardown_grace_time = 3s;

struct Teardown {
  std::shared_ptr<const LiveGraphs> graphs;
  std::atomic<bool> is_done = false;
  bool was_awaited = false;
  std::function<void()> unstarted;  // The work, if no thread could be started for it.
};

struct Teardowns {
  std::atomic<bool> is_exiting = false;
  std::mutex mutex;
  std::vector<std::shared_ptr<Teardown>> list;
};

// It is never destroyed, since the threads may outlive static objects.
Teardowns& teardowns() {
  static auto* const all = new Teardowns;
  return *all;
}

// An application often destroys its graphs after the scope and just before it exits. A thread that
// this wakes must not be inside NCCL while CUDA shuts down.
void let_teardowns_finish_at_exit() {
  const auto is_working = [](const auto& one) { return !one->is_done && !one->graphs->any(); };
  teardowns().is_exiting = true;
  std::unique_lock lock(teardowns().mutex);
  const std::vector<std::shared_ptr<Teardown>> list = teardowns().list;
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + teardown_grace_time;
  while (std::ranges::any_of(list, is_working) && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

std::vector<std::shared_ptr<Teardown>> take_new_teardowns() {
  const std::lock_guard lock(teardowns().mutex);
  std::vector<std::shared_ptr<Teardown>> taken;
  for (const std::shared_ptr<Teardown>& one : teardowns().list) {
    if (!std::exchange(one->was_awaited, true)) taken.push_back(one);
  }
  return taken;
}

Unfinished wait_for_teardown(Teardown& one, std::chrono::steady_clock::time_point start,
                             std::chrono::nanoseconds timeout, const std::function<void()>& check) {
  if (one.unstarted && !one.graphs->any()) {
    one.unstarted();
    one.is_done = true;
  }
  while (!one.is_done) {
    const auto waited = std::chrono::steady_clock::now() - start;
    if (one.graphs->any() && waited > graph_report_time) return Unfinished::held_by_own_graphs;
    if (one.graphs->has_had_any() && waited > teardown_grace_time)
      return Unfinished::maybe_held_by_other_graphs;
    if (waited > timeout) return Unfinished::timed_out;
    check();
    std::this_thread::sleep_for(200us);
  }
  return Unfinished::nothing;
}

}  // namespace

void start_teardown(std::shared_ptr<const LiveGraphs> graphs, const std::function<void()>& work) {
  // CUDA has started by now, so this handler runs before its own.
  [[maybe_unused]] static const int registered = std::atexit(let_teardowns_finish_at_exit);
  const auto one = std::make_shared<Teardown>();
  one->graphs = std::move(graphs);
  const std::lock_guard lock(teardowns().mutex);
  std::erase_if(teardowns().list, [](const auto& other) { return other->is_done.load(); });
  teardowns().list.push_back(one);
  try {
    std::thread([one, work] {
      work();
      one->is_done = true;
    }).detach();
  } catch (const std::system_error&) {
    one->unstarted = work;
  }
}

bool outlive(const LiveGraphs& graphs) {
  if (!graphs.any()) return true;
  while (graphs.any()) std::this_thread::sleep_for(10ms);
  return !teardowns().is_exiting;
}

Unfinished wait_for_teardowns(std::chrono::nanoseconds timeout,
                              const std::function<void()>& check) {
  const auto start = std::chrono::steady_clock::now();
  Unfinished worst = Unfinished::nothing;
  for (const std::shared_ptr<Teardown>& one : take_new_teardowns())
    worst = std::max(worst, wait_for_teardown(*one, start, timeout, check));
  return worst;
}

}  // namespace cohort::nccl
