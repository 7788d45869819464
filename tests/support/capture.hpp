// Captures what a test and its ranks print.
#pragma once

#include <gtest/gtest.h>

#include <string>

namespace cohort::test {

/// What this process and its children write to standard error while `action` runs.
template <class Action>
std::string stderr_of(const Action& action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

/// The same for standard output.
template <class Action>
std::string stdout_of(const Action& action) {
  testing::internal::CaptureStdout();
  action();
  return testing::internal::GetCapturedStdout();
}

}  // namespace cohort::test
