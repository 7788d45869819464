// The exit status of a process whose job failed without any call having thrown.
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using testing::HasSubstr;

std::vector<Ended> statuses_of(const std::string& scenario) {
  RunningJob job({program("status_job"), "shm", scenario}, Start::launched, 2);
  return {job.process(0).wait(), job.process(1).wait()};
}

TEST(ExitStatus, AFailureThatNoCallThrewIsPrintedAndEndsInStatusOne) {
  for (const char* scenario : {"dropped", "never_waited", "exit", "no_finalize", "named",
                               "unreceived", "second_scope", "exit_256", "then_throw"}) {
    for (const Ended& ended : statuses_of(scenario)) {
      SCOPED_TRACE(scenario + (": " + ended.output));
      EXPECT_EQ(ended.status, 1);
      EXPECT_THAT(ended.output, testing::ContainsRegex("cohort: .*(differs|without receiving)"));
      EXPECT_THAT(ended.output, HasSubstr("destructors ran"));
    }
  }
}

TEST(ExitStatus, QuickExitIsNoWayAround) {
  for (const char* scenario : {"quick_exit", "quick_exit_inside"}) {
    for (const Ended& ended : statuses_of(scenario)) EXPECT_EQ(ended.status, 1) << scenario;
  }
}

TEST(ExitStatus, NorIsExitDuringACall) {
  for (const Ended& ended : statuses_of("exit_in_call")) EXPECT_EQ(ended.status, 1) << ended.output;
}

// Rank 0 throws while rank 1, which is slow, is still opening its scope.
TEST(ExitStatus, AnExceptionThatAllRanksCatchIsTheApplicationsAffair) {
  for (const Ended& ended : statuses_of("only_throw")) {
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, HasSubstr("the application's own"));
  }
}

// Tracing starts with barriers, which on gloo end at different times on different ranks.
TEST(ExitStatus, AnExceptionThatAllRanksCatchFailsNoTracedStartOnGloo) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  RunningJob job({program("status_job"), "gloo", "only_throw"}, Start::launched, 4,
                 {{"COHORT_SUMMARY", "on"}});
  const Ended ended = job.finish();
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "the application's own"), 4);
}

TEST(ExitStatus, TheApplicationsOwnStatusStands) {
  for (const Ended& ended : statuses_of("own_status")) EXPECT_EQ(ended.status, 7);
}

TEST(ExitStatus, AFailureThatWasCaughtIsTheApplicationsAffair) {
  for (const Ended& ended : statuses_of("caught")) {
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, HasSubstr("worker caught MismatchError"));
  }
}

TEST(ExitStatus, EveryBackendsJobFails) {
  for (const std::string& backend : transports_and_nccl()) {
    RunningJob job({program("status_job"), backend, "dropped"}, Start::launched, 2);
    const Ended ended = job.finish();
    EXPECT_NE(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, HasSubstr("all_reduce #1 differs between ranks"));
  }
}

TEST(ExitStatus, CohortRunRestartsTheJobAndNamesTheCause) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "2", "--max-restarts", "1", "--",
                                   program("status_job"), "shm", "dropped"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_EQ(occurrences(ended.output, "destructors ran"), 4) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("all_reduce #1 differs between ranks"));
}

}  // namespace
}  // namespace cohort::test
