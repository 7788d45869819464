#include "plugin/funnel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "os/threads.hpp"

namespace cohort::detail {

Funnel::Funnel(Client& control, bool is_oversubscribed, bool is_for_one_thread)
    : control_(control),
      is_oversubscribed_(is_oversubscribed),
      only_thread_(is_for_one_thread ? this_thread_id() : 0) {}

bool Funnel::refuses_caller() const noexcept {
  return only_thread_ != 0 && only_thread_ != this_thread_id() && !is_cohort_thread();
}

void Funnel::run(const std::function<bool()>& poll, const bool& is_small) {
  constexpr std::chrono::milliseconds failure_check_period(50);
  Posted call{poll, is_small};
  Lock lock(mutex_);
  posted_.push_back(&call);
  while (!call.has_ended) {
    if (!call.has_begun && control_.failure().is_set()) {
      std::erase(posted_, &call);
      throw std::runtime_error("aborted");
    }
    if (is_cohort_thread()) {
      ended_.wait_for(lock, failure_check_period);
    } else {
      poll_while_waiting(lock);
    }
  }
  if (call.error) std::rethrow_exception(call.error);
}

void Funnel::poll_while_waiting(Lock& lock) {
  lock.unlock();
  const bool is_refused = refuses_caller();
  if (is_refused && !control_.failure().is_set()) {
    const int rank = control_.rank();
    const Failure failure{Failure::Kind::other, rank,
                          fmt::format("rank {} waited on the wrong thread: {}", rank, refusal)};
    control_.send_fatal(Failed{failure}, failure);
    control_.await_failure();
  }
  wake();
  if (is_refused || is_cohort_thread()) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  } else {
    poll_all();
  }
  lock.lock();
}

void Funnel::poll_all() {
  Lock polling(polling_);
  {
    const Lock lock(mutex_);
    polled_ = posted_;
    for (Posted* call : polled_) call->has_begun = true;
  }
  const bool is_empty = polled_.empty();
  const bool are_small = std::ranges::all_of(polled_, [](Posted* call) { return call->is_small; });
  bool any_ended = false;
  for (Posted* call : polled_) any_ended = advance(*call) || any_ended;
  const long idle = idle_passes_ = any_ended ? 0 : idle_passes_ + 1;
  polling.unlock();

  constexpr long passes_before_sleep = 100'000;
  if (any_ended) return;
  if (are_small && idle > passes_before_sleep) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  } else if (is_empty || is_oversubscribed_ || idle % 32 == 0) {
    std::this_thread::yield();
  }
}

// Returns whether the call has ended, after which its owner may destroy it at any moment.
bool Funnel::advance(Posted& call) {
  try {
    if (!call.poll()) return false;
  } catch (...) {
    call.error = std::current_exception();
  }
  const Lock lock(mutex_);
  std::erase(posted_, &call);
  call.has_ended = true;
  ended_.notify_all();
  return true;
}

void Funnel::await_poller(Lock& lock) {
  Lock own(mutex_);
  lock.unlock();
  woken_.wait(own, [this, seen = wakes_] { return wakes_ != seen; });
  own.unlock();
  lock.lock();
}

void Funnel::wake() {
  const Lock lock(mutex_);
  ++wakes_;
  woken_.notify_all();
}

}  // namespace cohort::detail
