// The example that trains with OpenCL kernels.
#include <cstdio>
#include <utility>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// The loss before the first step, and after the last.
std::pair<double, double> losses_of(const Words& command) {
  // Otherwise PoCL compiles each kernel again for each number of work items.
  const Ended ended =
      run_command(command, {{"POCL_WORK_GROUP_SPECIALIZATION", "0"}}, std::chrono::seconds(80));
  EXPECT_EQ(ended.status, 0) << ended.output;
  std::pair<double, double> losses;
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the count is checked.
  EXPECT_EQ(std::sscanf(ended.output.c_str(), "step=0 loss=%lf step=200 loss=%lf", &losses.first,
                        &losses.second),
            2)
      << ended.output;
  return losses;
}

TEST(OpenclExample, LearnsOnThreeRanksWhatItLearnsInOneProcess) {
  const auto [first, last] = losses_of({program("opencl_training")});
  EXPECT_LT(last, first / 20);
  const auto [shared_first, shared_last] = losses_of({program("opencl_training"), "3"});
  EXPECT_NEAR(shared_first, first, first * 1e-5);
  EXPECT_NEAR(shared_last, last, last * 1e-3);
}

}  // namespace
}  // namespace cohort::test
