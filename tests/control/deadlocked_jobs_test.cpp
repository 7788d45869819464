// Ranks that wait for each other. The timeout is 30 minutes, so no case passes by timing out.
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

const std::string verdict = "deadlock: every rank is waiting for another, and none can go on";
const std::string suspicion = "warning: possible deadlock";

Ended run_scenario(const std::string& backend, const std::string& scenario,
                   Start start = Start::spawned) {
  RunningJob job({program("deadlock_job"), backend, scenario}, start, 3);
  return job.finish();
}

std::string deadlock_in(const std::string& backend, const std::string& scenario,
                        Start start = Start::spawned) {
  const Ended ended = run_scenario(backend, scenario, start);
  EXPECT_NE(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr(verdict));
  EXPECT_THAT(ended.output, Not(HasSubstr(suspicion)));
  return ended.output;
}

using Deadlocks = testing::TestWithParam<std::string>;

TEST_P(Deadlocks, CrossedGroupsAreNamedWithWhoWaitsForWhom) {
  const std::string output = deadlock_in(GetParam(), "groups");
  EXPECT_THAT(output, HasSubstr("SpawnError blaming 1 "));
  EXPECT_THAT(output, ContainsRegex("rank 0 and rank 2: is waiting for rank 1 in barrier #1 at "
                                    "deadlock_job.cpp:[0-9]+ in the group \"data\" of rank 0, "));
  EXPECT_THAT(output, ContainsRegex("rank 1: is waiting for rank 0 and rank 2 in barrier #1 at "
                                    "deadlock_job.cpp:[0-9]+ in the group \"model\""));
}

TEST_P(Deadlocks, ARingOfReceivesIsNamedWithNoCulprit) {
  const std::string output = deadlock_in(GetParam(), "ring", Start::launched);
  EXPECT_THAT(output, HasSubstr("rank 2: is waiting for rank 0 in recv #1 from rank 0"));
  EXPECT_EQ(occurrences(output, " blaming "), occurrences(output, "TimeoutError blaming -1"));
}

INSTANTIATE_TEST_SUITE_P(, Deadlocks, testing::ValuesIn(transports_and_nccl()), backend_name);

TEST(Deadlock, ASkippedBackwardPassIsNamedByItsBucketAndStep) {
  for (const std::string backend : {"shm", "horovod"}) {
    if (!has_backend(backend)) continue;
    const std::string output = deadlock_in(backend, "backward");
    EXPECT_THAT(output, HasSubstr("SpawnError blaming 1 "));
    EXPECT_THAT(output, ContainsRegex("rank 0 and rank 2: is waiting for rank 1 in [^\n]*bucket 0"
                                      "[^\n]* of step 41[^\n]* in the group \"GradientSync"));
    EXPECT_THAT(output, HasSubstr("rank 1: is waiting for rank 0 and rank 2 in barrier #"));
  }
}

TEST(Deadlock, ACoordinatorsTensorsAreNamed) {
  const std::string output = deadlock_in("shm", "tensors");
  EXPECT_THAT(output, ContainsRegex("rank 0 and rank 2: is waiting for rank 1 in tensor \"weight\" "
                                    "at deadlock_job.cpp:[0-9]+ in the group \"Coordinator\""));
  EXPECT_THAT(output, HasSubstr("rank 1: is waiting for rank 0 and rank 2 in tensor \"bias\""));
}

TEST(Deadlock, ACoordinatorsJoinIsNamed) {
  EXPECT_THAT(deadlock_in("shm", "join"),
              HasSubstr("rank 0 and rank 2: is waiting for rank 1 in join at deadlock_job.cpp:"));
}

TEST(Deadlock, IsFoundAtTheEndOfTheScope) {
  EXPECT_THAT(deadlock_in("shm", "pending"), HasSubstr("rank 0: is waiting for rank 1 in recv #1"));
}

TEST(Deadlock, IsFoundThoughARankHasLeft) {
  EXPECT_THAT(deadlock_in("shm", "left"), HasSubstr("rank 2: has left its scope"));
}

TEST(Deadlock, IsFoundThoughThreadsSleepThatNothingCanWake) { deadlock_in("shm", "idle"); }

TEST(Deadlock, AThreadThatMayYetMakeTheCallGetsOneWarning) {
  for (const char* scenario : {"rescued", "condition", "signal"}) {
    const Ended ended = run_scenario("shm", scenario);
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "finished"), 3);
    EXPECT_EQ(occurrences(ended.output, suspicion), 1) << ended.output;
    EXPECT_THAT(ended.output, HasSubstr("unless another thread of rank 1 makes the missing call"));
    EXPECT_THAT(ended.output, HasSubstr("is waiting for rank 1 in barrier #1"));
  }
}

TEST(Deadlock, TheJobEndsOnceThatThreadHas) {
  const Ended ended = run_scenario("shm", "abandoned");
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr(suspicion));
  EXPECT_THAT(ended.output, HasSubstr(verdict));
}

TEST(Deadlock, ABusyRankWithACallPendingIsNone) {
  const Ended ended = run_scenario("shm", "busy");
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, Not(HasSubstr("deadlock")));
}

}  // namespace
}  // namespace cohort::test
