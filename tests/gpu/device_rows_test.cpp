// What `cohort check --device` says of a stream-ordered plugin with one fault, on the stand-in.
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

void expect_row(const std::string& plugin, const std::string& row, int status,
                const std::string& verdict, Environment environment = {}) {
  environment["LD_LIBRARY_PATH"] = standin_folder();
  environment["COHORT_PLUGIN_PATH"] = test_plugins() + "/nccl";
  const Ended ended = run_command(
      {program("cohort"), "check", plugin, "-n", "2", "--device", "--only", row}, environment);
  EXPECT_EQ(ended.status, status) << ended.output;
  EXPECT_THAT(ended.output, ContainsRegex("(^|\n)" + row + " +" + verdict));
}

TEST(DeviceRows, PassOnNccl) {
  for (const std::string row : {"abort", "dead_rank"}) expect_row("nccl", row, 0, "passed\n");
}

TEST(DeviceRows, FindAnAbortThatLeavesWorkOnTheDevice) {
  const Environment soon{{"COHORT_ABORT_TIMEOUT", "0.3"}};
  for (const std::string row : {"abort", "dead_rank"}) {
    expect_row("nccl_idle_abort", row, 1, "failed: abort left rank 0 .*core ended the process",
               soon);
  }
  expect_row("nccl_no_abort", "abort", 0, "core ended the process; the backend has no abort", soon);
}

TEST(DeviceRows, FindMisalignedAllocations) {
  expect_row("nccl_misaligned", "allocate_device", 1, "failed: .*wrong alignment");
}

TEST(DeviceRows, FindABatchWhoseCallsWaitForEachOther) {
  expect_row("nccl_unbatched", "batch", 1, "failed: .*timed out",
             {{"COHORT_TIMEOUT", "2"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
}

TEST(DeviceRows, SayThatNcclHasItsOwnMinAndMax) {
  expect_row("nccl", "special_values", 0, "passed, without min and max");
}

}  // namespace
}  // namespace cohort::test
