// Clocks that stand still while the process is stopped, so that Ctrl-Z causes no timeout.
#pragma once

#include <algorithm>
#include <mutex>
#include <utility>

#include "os/deadline.hpp"

namespace cohort::detail {

/// Measures a wait, leaving out the time for which the process was stopped, as by Ctrl-Z. No clock
/// tells that time, so it is taken to be any long gap between two readings: whoever waits must read
/// the stopwatch at least once per `period`.
class Stopwatch {
 public:
  static constexpr std::chrono::milliseconds period{200};

  /// The time since construction.
  Seconds elapsed() {
    const Deadline now = Clock::now();
    return elapsed_ += std::min<Seconds>(now - std::exchange(last_reading_, now), longest_gap);
  }

  /// When to read it again, in a wait that lasts until it shows `limit`.
  Deadline next_reading(Seconds limit) {
    return deadline_in(std::min<Seconds>(limit - elapsed(), period));
  }

  /// Calls `wait_until(deadline)` until that returns true, or until the stopwatch shows `limit`.
  /// Returns false in the latter case.
  template <class WaitUntil>
  bool wait(Seconds limit, const WaitUntil& wait_until) {
    while (!wait_until(next_reading(limit))) {
      if (elapsed() >= limit) return false;
    }
    return true;
  }

 private:
  static constexpr std::chrono::milliseconds longest_gap{500};

  Deadline last_reading_ = Clock::now();
  Seconds elapsed_{0};
};

/// A `Stopwatch` as a clock that threads share. One of them must read it once per period. Its times
/// fall behind those of `Clock`, and mean nothing to a timed wait.
class RunningClock {
 public:
  Deadline now() const {
    const std::lock_guard lock(mutex_);
    return start_ + to_nanoseconds(stopwatch_.elapsed());
  }

 private:
  Deadline start_ = Clock::now();
  mutable std::mutex mutex_;
  mutable Stopwatch stopwatch_;
};

}  // namespace cohort::detail
