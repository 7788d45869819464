// What other threads see of a job's failure while its backend is being aborted.
#include "control/failure_latch.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "cohort/error.hpp"

namespace cohort::detail {
namespace {

// The abort wakes an application that waits for its stream. Its next call must not succeed, or it
// would take the aborted call's result for valid.
TEST(FailureLatch, ACheckThrowsOnceAnAbortHasBegun) {
  FailureLatch latch;
  std::atomic<bool> is_aborted = false;
  const Registration abort = latch.on_failure([&] {
    is_aborted = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  });
  std::thread failing([&] { latch.set({Failure::Kind::timeout, 1, "too late"}); });
  while (!is_aborted) std::this_thread::yield();
  EXPECT_THROW(latch.check(), TimeoutError);
  EXPECT_TRUE(latch.is_set());
  failing.join();
}

}  // namespace
}  // namespace cohort::detail
