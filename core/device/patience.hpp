#pragma once

#include <thread>

#include "health/job.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

/// Polls until `is_done()`, or returns false once the job has failed. CUDA's own waits could not be
/// ended by a deadline.
template <class Condition>
[[nodiscard]] bool poll_while_healthy(const Job& job, const Condition& is_done) {
  const Deadline start = Clock::now();
  while (!is_done()) {
    if (job.has_failed()) return false;
    // A nap adds about 2 % to the wait, at most.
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
void poll_until(const Job& job, const Condition& is_done) {
  if (!poll_while_healthy(job, is_done)) job.check();
}

}  // namespace cohort::detail
