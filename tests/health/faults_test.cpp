// Every way in which a rank can fail or stall ends with the right rank named and nothing left.
#include "support/faults.hpp"

namespace cohort::test {
namespace {

TEST_P(Faults, AKilledRankIsNamed) {
  for (const int victim : {0, 2}) {
    const std::string who = "rank " + std::to_string(victim);
    expect_blamed(run("kill", victim), "PeerError", victim,
                  who + (start() == Start::spawned ? " was killed by SIGKILL" : " died"));
  }
}

TEST_P(Faults, ARankKilledInMidTransferIsNamed) {
  const Ended ended = run("kill_midway", 1);
  if (!uses_mpi(backend())) return expect_blamed(ended, "PeerError", 1, "rank 1 died");
  // MPI cannot return from there.
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, ContainsRegex("rank 1 (died|was killed)"));
}

TEST_P(Faults, AnExceptionReachesEveryRankWithItsText) {
  for (const int victim : {0, 1}) {
    expect_blamed(run("throw", victim), "PeerError", victim,
                  "rank " + std::to_string(victim) + " threw an exception: the loss is 100% {nan}");
  }
}

TEST_P(Faults, AnExceptionIsNamedThoughAnAsyncCallHoldsItUp) {
  for (const std::string scenario : {"pending_recv", "pending_named"}) {
    const Ended ended = run(scenario, 1);
    expect_blamed(ended, "PeerError", 1, "rank 1 threw an exception while an async call");
    if (start() == Start::spawned) {
      EXPECT_THAT(ended.output, HasSubstr("rank 1 threw an exception: before"));
    }
  }
}

TEST_P(Faults, AnUncaughtExceptionAndAnExitAreNamed) {
  expect_blamed(run("terminate", 1), "PeerError", 1, "rank 1 threw an exception: in a thread");
  expect_blamed(run("exit", 0), "PeerError", 0, "rank 0 exited with status 3");
}

TEST_P(Faults, ARankThatReturnsEarlyIsNamed) {
  expect_blamed(run("return", 0), "PeerError", 0, "rank 0 left its scope early, so all_reduce #3");
  expect_blamed(run("return_value", 2), "PeerError", 2, "rank 2 left its");
}

TEST_P(Faults, UnevenBatchesNameTheRankThatLeft) {
  expect_blamed(run("batches", 1), "PeerError", 1,
                "rank 1 left its scope early, so all_reduce #13");
}

TEST_P(Faults, AReceiveFromARankThatHasGoneFails) {
  expect_blamed(run("return_recv", 1), "PeerError", 1, "so recv #1 from rank 1 at fault_job.cpp:");
}

TEST_P(Faults, AStoppedRankGetsOneWarningAndThenATimeout) {
  const Ended ended = run(
      "stop", 1,
      {{"COHORT_TIMEOUT", "2"}, {"COHORT_STALL_WARNING", "0.7"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  expect_blamed(ended, "TimeoutError", 1,
                "timed out after 2 s, waiting for rank 1\n  rank 1: is not responding");
  EXPECT_EQ(occurrences(ended.output, "warning: all_reduce #3"), 1) << ended.output;
}

TEST_P(Faults, TwoJobsAtOnceBothFinish) {
  RunningJob first(fault_job(backend(), "none", 0), start(), ranks);
  RunningJob second(fault_job(backend(), "none", 0), start(), 2);
  EXPECT_EQ(occurrences(first.finish().output, "finished"), ranks);
  EXPECT_EQ(occurrences(second.finish().output, "finished"), 2);
}

INSTANTIATE_TEST_SUITE_P(, Faults, each_transport(Start::spawned, Start::launched), name_case);

TEST_P(SpawnedFaults, ASlowRankGetsOneWarningAndTheJobGoesOn) {
  const Ended ended = run("slow", 2, {{"COHORT_STALL_WARNING", "1"}});
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "warning: all_reduce"), 1) << ended.output;
  EXPECT_THAT(ended.output,
              HasSubstr("is stalled after 1 s, waiting for rank 2\n  rank 2: is busy outside "
                        "cohort; its last known call was broadcast #2"));
}

TEST_P(SpawnedFaults, AnExceptionThatIsCaughtWaitsForSlowRanksAndTheJobGoesOn) {
  const Ended ended = run("pending_caught", 1);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("worker 1 went on"));
}

TEST_P(SpawnedFaults, ARankThatFinishesLongAfterTheOthersIsLeftAlone) {
  const Ended ended = run(
      "linger", 1,
      {{"COHORT_TIMEOUT", "1.5"}, {"COHORT_STALL_WARNING", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "finished\n"), ranks);
  EXPECT_THAT(ended.output, Not(HasSubstr("the end of the scope")));
}

INSTANTIATE_TEST_SUITE_P(, SpawnedFaults, each_transport(Start::spawned), name_case);

// Cases for separate processes that nobody supervises.
class LoneFaults : public Faults {};

TEST_P(LoneFaults, AProcessCanOpenANewScopeAfterAFailure) {
  for (const int victim : {0, 1}) {
    const Ended ended = run("recover", victim);
    EXPECT_EQ(ended.status, 0);
    EXPECT_EQ(occurrences(ended.output, "recovered with the sum 6"), ranks) << ended.output;
  }
}

TEST_P(LoneFaults, TheCauseIsPrintedOnceWithoutTheApplicationsHelp) {
  for (const int victim : {0, 1}) {
    const std::string output = '\n' + run("kill_recv", victim).output;
    EXPECT_EQ(occurrences(output, "\ncohort: rank " + std::to_string(victim) + " died"), 1)
        << output;
  }
}

TEST_P(LoneFaults, ADeathIsNamedThoughTheRankHasForkedAChild) {
  for (const int victim : {0, 1}) {
    RunningJob job(fault_job(backend(), "kill_forked", victim), start(), ranks);
    EXPECT_TRUE(job.wait_for_output("main caught PeerError blaming " + std::to_string(victim), 2));
  }
}

TEST_P(LoneFaults, RunThrowsTheErrorOfACallThatNobodyWaitedFor) {
  EXPECT_EQ(occurrences(run("unwaited", 1).output, "main caught MismatchError blaming 1"), ranks);
}

TEST_P(LoneFaults, AnExceptionThatUnwindsTheScopeIsNamed) {
  expect_blamed(run("unwind", 2), "PeerError", 2, "rank 2 left its scope with an exception");
}

TEST_P(LoneFaults, AStoppedRankZeroIsNamedByTheOthersThemselves) {
  const Ended ended = run("stop", 0, {{"COHORT_TIMEOUT", "3"}, {"COHORT_STALL_WARNING", "0.5"}});
  expect_blamed(ended, "TimeoutError", 0, "timed out after 3 s: rank 0 is not responding");
  EXPECT_EQ(occurrences(ended.output, "warning: all_reduce #3"), 1) << ended.output;
}

TEST_P(LoneFaults, OnceRankZeroHasLeftNoHealthyRankIsBlamed) {
  const Ended ended =
      run("after_rank_0", 2, {{"COHORT_TIMEOUT", "1.5"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  EXPECT_THAT(ended.output, HasSubstr("rank 0 has waited 1.5 s for rank 1 and rank 2"));
  EXPECT_THAT(ended.output, ContainsRegex("worker 1 caught [A-Za-z]+ blaming -1"));
  EXPECT_THAT(ended.output, HasSubstr("cannot tell which rank is at fault"));
  EXPECT_THAT(ended.output, Not(HasSubstr("not responding")));
}

std::vector<std::string> without_mpi() {
  std::vector<std::string> names = transports_and_nccl();
  std::erase_if(names, uses_mpi);
  return names;
}

INSTANTIATE_TEST_SUITE_P(, LoneFaults,
                         testing::Combine(testing::ValuesIn(without_mpi()),
                                          testing::Values(Start::launched)),
                         name_case);

TEST(ComposedFaults, ADeathInMidTransferIsNamed) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  RunningJob job(fault_job("shm+gloo", "kill_midway", 1), Start::launched, 3);
  const std::string output = job.finish().output;
  EXPECT_EQ(occurrences(output, "main caught PeerError blaming 1"), 2) << output;
}

TEST(Stalls, GroupsCalledInConflictingOrdersTimeOut) {
  RunningJob job(fault_job("shm", "crossed", 0), Start::spawned, 2,
                 {{"COHORT_TIMEOUT", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  const std::string output = job.finish().output;
  EXPECT_EQ(occurrences(output, "caught TimeoutError"), 2) << output;
  EXPECT_THAT(output, HasSubstr("is waiting in barrier #1 at fault_job.cpp:"));
  EXPECT_THAT(output, HasSubstr("in the group of rank 1 and rank 0"));
}

TEST(Stalls, ARankStoppedAfterItsLastCallIsNamedAtTheEndOfTheScope) {
  RunningJob job(fault_job("shm", "stop_at_end", 1), Start::spawned, 2,
                 {{"COHORT_TIMEOUT", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  const Ended ended = job.finish();
  EXPECT_THAT(ended.output, HasSubstr("SpawnError blaming 1"));
  EXPECT_THAT(ended.output,
              HasSubstr("the end of the scope timed out after 1 s, waiting for rank 1"));
}

}  // namespace
}  // namespace cohort::test
