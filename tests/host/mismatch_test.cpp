// Ranks whose calls differ are told how, and keep their buffers.
#include "support/faults.hpp"

namespace cohort::test {
namespace {

void expect_mismatch(const std::string& scenario, const std::string& text) {
  const Ended ended = Faults::run(scenario, 1);
  Faults::expect_blamed(ended, "MismatchError", 1, text);
  EXPECT_THAT(ended.output, HasSubstr("at fault_job.cpp:"));
  EXPECT_THAT(ended.output, HasSubstr("the ranks diverged at call #3"));
  EXPECT_THAT(ended.output, Not(HasSubstr("lost its buffer")));
  if (!Faults::under_mpirun()) {
    EXPECT_EQ(occurrences(ended.output, "kept its buffer"), Faults::ranks) << ended.output;
  }
}

TEST_P(Faults, DifferentCountsAreShown) {
  expect_mismatch("count",
                  "all_reduce #3 differs between ranks: rank 0 and rank 2 passed 100000 float32 "
                  "(sum), rank 1 passed 999 float32 (sum)");
}

TEST_P(Faults, DifferentTypesAreShown) {
  expect_mismatch("type", "rank 1 passed 100000 int32 (sum)");
}

TEST_P(Faults, DifferentOperatorsAreShown) {
  expect_mismatch("operator", "rank 1 passed 100000 float32 (max)");
}

TEST_P(Faults, DifferentRootsAreShown) {
  expect_mismatch("root", "rank 1 passed 100000 float32 (root 1)");
}

TEST_P(Faults, DifferentCollectivesAreShown) {
  expect_mismatch("collective",
                  "called all_reduce with 100000 float32 (sum), rank 1 called barrier");
}

INSTANTIATE_TEST_SUITE_P(, Faults, each_transport(Start::spawned, Start::launched), name_case);

TEST_P(SpawnedFaults, SubtlerMismatchesAreShown) {
  expect_mismatch("empty", "rank 1 passed 0 float32 (sum)");
  expect_mismatch("scale", "rank 1 passed 100000 float32 (sum), prescale 0.5, postscale 1");
  expect_mismatch("members", "passed ranks [0, 1], rank 1 passed ranks [0, 2]");
  expect_mismatch("value", "rank 1 passed root 0, std::vector<int");
}

INSTANTIATE_TEST_SUITE_P(, SpawnedFaults, each_transport(Start::spawned), name_case);

}  // namespace
}  // namespace cohort::test
