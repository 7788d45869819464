// Runs a test's body in real processes.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "cohort/cohort.hpp"
#include "support/matchers.hpp"

/// Skips a test, visibly, for want of something on this machine. Under .ci/run it fails instead.
#define SKIP_UNLESS(condition, missing)                                                            \
  do {                                                                                             \
    if (condition) break;                                                                          \
    if (cohort::test::forbids_skips()) FAIL() << "this run may not skip, and needs " << (missing); \
    GTEST_SKIP() << "needs " << (missing);                                                         \
  } while (false)

namespace cohort::test {

bool forbids_skips();

/// The host backends in this build: shm, and gloo, mpi and horovod where they were found.
std::vector<std::string> backends();

/// The backends that move data in a way of their own. horovod is mpi's transport.
std::vector<std::string> transports();

/// `backends()`, and the plugin template, which only `test_plugins()` holds.
std::vector<std::string> backends_and_template();

bool has_backend(const std::string& name);

/// Spawns `count` ranks that run `body(rank)`. A failed expectation or an exception on any rank
/// fails the test. The timeout is 60 s unless `options` sets one.
void on_ranks(const std::string& backend, int count, const std::function<void(int)>& body,
              Options options = {});

/// Spawns ranks as `on_ranks` does, and returns the message with which their job must fail.
std::string failure_of(const std::string& backend, int count, const std::function<void(int)>& body,
                       Options options = {});

/// The message of the `E` that `action` throws. If it throws none, the test fails.
template <class E = Error, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const E& error) {
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

/// Names a parameterised test after its backend.
std::string backend_name(const testing::TestParamInfo<std::string>& info);

}  // namespace cohort::test
