// The end of a process: its exit status when its job failed without any call having thrown, and its
// wait in MPI_Finalize.
#include <fstream>

#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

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
      EXPECT_THAT(ended.output, ContainsRegex("cohort: .*(differs|without receiving)"));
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

TEST(Stalls, AWaitInMpiFinalizeGetsAWarningAndMayStillEndWell) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  for (const int victim : {0, 1}) {
    const TempDir folder;
    const std::filesystem::path release = folder.path() / "release";
    RunningJob job(fault_job("mpi", "outstay", victim), Start::launched, 3,
                   {{"COHORT_STALL_WARNING", "0.5"}, {"RELEASE_FILE", release}});
    EXPECT_TRUE(job.wait_for_output("the exit of rank " + std::to_string(1 - victim) +
                                        " is stalled after 0.5 s, waiting for all ranks to end "
                                        "the backend \"mpi\": rank " +
                                        std::to_string(victim) + " has not begun to exit",
                                    1));
    std::ofstream(release).close();
    const Ended ended = job.finish();
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_THAT(ended.output, Not(HasSubstr("the exit of rank 2")));
  }
}

TEST(Stalls, ARankThatNeverReachesMpiFinalizeIsNamedAtTheTimeout) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Environment environment{
      {"COHORT_TIMEOUT", "1.5"}, {"COHORT_STARTUP_TIMEOUT", "60"}, {"RELEASE_FILE", "/never"}};
  for (const int victim : {0, 2}) {
    const Ended ended =
        RunningJob(fault_job("mpi", "outstay", victim), Start::launched, 3, environment).finish();
    EXPECT_NE(ended.status, 0);
    EXPECT_EQ(occurrences(ended.output,
                          "timed out after 1.5 s, waiting for all ranks to end the "
                          "backend \"mpi\": rank " +
                              std::to_string(victim) + " has not begun"),
              1)
        << ended.output;
  }
  const Ended spawned =
      RunningJob(fault_job("mpi", "hang_at_end", 1), Start::spawned, 3, environment).finish();
  EXPECT_THAT(spawned.output, HasSubstr("SpawnError blaming 1"));
  EXPECT_THAT(spawned.output, HasSubstr("rank 1 has not begun to exit"));
}

}  // namespace
}  // namespace cohort::test
