// Waits for a device by polling, since its runtime's own waits could not be ended when the job
// fails.
#pragma once

#include <thread>

#include "control/failure_latch.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

/// Polls until `is_done()`, or returns false once the job has failed.
template <class Condition>
[[nodiscard]] bool poll_unless_failed(const FailureLatch& failure, const Condition& is_done) {
  const Deadline start = Clock::now();
  while (!is_done()) {
    if (failure.is_set()) return false;
    // A sleep adds about 2 % to the wait, at most.
    const auto waited = Clock::now() - start;
    if (waited < std::chrono::milliseconds(4)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(
          std::min<Clock::duration>(waited / 100, std::chrono::milliseconds(2)));
    }
  }
  return true;
}

/// The same, but it throws the job's failure.
template <class Condition>
void poll_until(const FailureLatch& failure, const Condition& is_done) {
  if (!poll_unless_failed(failure, is_done)) failure.raise();
}

}  // namespace cohort::detail
