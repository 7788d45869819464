#include "plugin/funnel.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "os/threads.hpp"

namespace cohort::detail {

const char* const Funnel::refusal =
    "MPI was started below MPI_THREAD_SERIALIZED, so only the thread that started it may make "
    "blocking calls or wait; start it with MPI_Init_thread and MPI_THREAD_MULTIPLE";

Funnel::Funnel(Job& job, bool is_for_one_thread)
    : job_(job), only_thread_(is_for_one_thread ? this_thread_id() : 0) {}

bool Funnel::refuses_caller() const noexcept {
  return only_thread_ != 0 && only_thread_ != this_thread_id() && !is_cohort_thread();
}

void Funnel::run(const std::function<bool()>& poll, bool is_small) {
  constexpr std::chrono::milliseconds failure_check_period(50);
  Posted call{poll, is_small};
  Lock lock(mutex_);
  posted_.push_back(&call);
  while (!call.has_ended) {
    if (!call.has_begun && job_.has_failed()) {
      std::erase(posted_, &call);
      throw std::runtime_error("aborted");
    }
    if (is_cohort_thread()) {
      ended_.wait_for(lock, failure_check_period);
    } else {
      serve(lock);
    }
  }
  if (call.error) std::rethrow_exception(call.error);
}

void Funnel::serve(Lock& lock) {
  lock.unlock();
  serve();
  lock.lock();
}

void Funnel::serve() {
  const bool is_refused = refuses_caller();
  if (is_refused && !job_.has_failed()) {
    const Job::Unseen unseen;
    job_.report({Failure::Kind::other, job_.rank,
                 fmt::format("rank {} waited on the wrong thread: {}", job_.rank, refusal)});
  }
  wake();
  if (is_refused || is_cohort_thread()) {
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  } else {
    poll_all();
  }
}

void Funnel::poll_all() {
  Lock serving(serving_);
  {
    const Lock lock(mutex_);
    polled_ = posted_;
    for (Posted* call : polled_) call->has_begun = true;
  }
  const bool is_empty = polled_.empty();
  const bool are_small = std::ranges::all_of(polled_, &Posted::is_small);
  bool any_ended = false;
  for (Posted* call : polled_) any_ended = advance(*call) || any_ended;
  const long idle = idle_passes_ = any_ended ? 0 : idle_passes_ + 1;
  serving.unlock();

  constexpr long passes_before_sleep = 100'000;
  if (any_ended) return;
  if (are_small && idle > passes_before_sleep) {
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  } else if (is_empty || job_.crowded || idle % 32 == 0) {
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

void Funnel::await_server(Lock& lock) {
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
