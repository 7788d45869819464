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

}  // namespace cohort::test
