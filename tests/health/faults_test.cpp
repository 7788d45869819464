// Every way in which a job can go wrong ends with the right rank named and nothing left. The
// timeout is far beyond each test's deadline unless the test is about it, so no case passes by
// timing out.
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <regex>

#include "control/server.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr int ranks = 3;

std::vector<std::string> command(const std::string& backend, const std::string& scenario,
                                 int victim) {
  return {program("fault_job"), backend, scenario, std::to_string(victim)};
}

class Faults : public testing::TestWithParam<std::tuple<std::string, Start>> {
 protected:
  static std::string backend() { return std::get<0>(GetParam()); }
  static Start start() { return std::get<1>(GetParam()); }
  static bool under_mpirun() { return start() == Start::launched && uses_mpi(backend()); }

  static Ended run(const std::string& scenario, int victim, const Environment& environment = {}) {
    RunningJob job(command(backend(), scenario, victim), start(), ranks, environment);
    return job.finish(scenario.starts_with("stop") ? victim : -1);
  }

  // The parent and every survivor name the victim. mpirun may kill survivors before they can, but
  // the cause is printed all the same.
  static void expect_blamed(const Ended& ended, const std::string& type, int victim,
                            const std::string& cause) {
    SCOPED_TRACE(ended.output);
    const std::string blame = " blaming " + std::to_string(victim) + " at ";
    EXPECT_NE(ended.status, 0);
    EXPECT_THAT(ended.output, HasSubstr(cause));
    EXPECT_EQ(occurrences(ended.output, " blaming "), occurrences(ended.output, blame));
    EXPECT_EQ(occurrences(ended.output, "main caught SpawnError" + blame),
              start() == Start::spawned ? 1 : 0);
    for (int rank = 0; rank < ranks && !under_mpirun(); ++rank) {
      if (rank == victim) continue;
      EXPECT_THAT(ended.output,
                  HasSubstr("worker " + std::to_string(rank) + " caught " + type + blame));
    }
  }

  static void expect_mismatch(const std::string& scenario, const std::string& text) {
    const Ended ended = run(scenario, 1);
    expect_blamed(ended, "MismatchError", 1, text);
    EXPECT_THAT(ended.output, HasSubstr("at fault_job.cpp:"));
    EXPECT_THAT(ended.output, HasSubstr("the ranks diverged at call #3"));
    EXPECT_THAT(ended.output, Not(HasSubstr("lost its buffer")));
    if (!under_mpirun()) {
      EXPECT_EQ(occurrences(ended.output, "kept its buffer"), ranks) << ended.output;
    }
  }
};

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
  EXPECT_THAT(ended.output, testing::ContainsRegex("rank 1 (died|was killed)"));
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

TEST_P(Faults, TwoJobsAtOnceBothFinish) {
  RunningJob first(command(backend(), "none", 0), start(), ranks);
  RunningJob second(command(backend(), "none", 0), start(), 2);
  EXPECT_EQ(occurrences(first.finish().output, "finished"), ranks);
  EXPECT_EQ(occurrences(second.finish().output, "finished"), 2);
}

std::string name_case(const testing::TestParamInfo<Faults::ParamType>& info) {
  return std::get<0>(info.param) +
         (std::get<1>(info.param) == Start::spawned ? "_spawned" : "_launched");
}

INSTANTIATE_TEST_SUITE_P(, Faults,
                         testing::Combine(testing::ValuesIn(transports_and_nccl()),
                                          testing::Values(Start::spawned, Start::launched)),
                         name_case);

// Cases that do not depend on how the job was started.
using SpawnedFaults = Faults;

TEST_P(SpawnedFaults, SubtlerMismatchesAreShown) {
  expect_mismatch("empty", "rank 1 passed 0 float32 (sum)");
  expect_mismatch("scale", "rank 1 passed 100000 float32 (sum), prescale 0.5, postscale 1");
  expect_mismatch("members", "passed ranks [0, 1], rank 1 passed ranks [0, 2]");
  expect_mismatch("value", "rank 1 passed root 0, std::vector<int");
}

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

TEST_P(SpawnedFaults, NoWorkerSurvivesItsParent) {
  RunningJob job(command(backend(), "forever", 0), start(), ranks);
  ASSERT_TRUE(job.wait_for_output("is ready", ranks));
  ::kill(job.process().pid(), SIGKILL);
  EXPECT_EQ(job.finish().status, 128 + SIGKILL);
}

TEST_P(SpawnedFaults, CtrlCEndsTheJob) {
  RunningJob job(command(backend(), "hang", 1), start(), ranks);
  ASSERT_TRUE(job.wait_for_output("is ready", ranks));
  ::kill(job.process().pid(), SIGINT);
  EXPECT_EQ(job.finish().status, 130);
}

TEST_P(SpawnedFaults, AWorkerThatIgnoresSigtermIsKilled) {
  const Ended ended = run("ignore_term", 1, {{"COHORT_GRACE", "0.3"}});
  EXPECT_THAT(ended.output, HasSubstr("SpawnError blaming 1"));
  EXPECT_THAT(ended.output, HasSubstr("rank 1 threw an exception: first"));
}

TEST_P(SpawnedFaults, SigtermToOneRankOrTheParentStopsAllAtTheSameStep) {
  for (const bool to_parent : {false, true}) {
    RunningJob job(command(backend(), "preempt", 0), start(), ranks);
    ASSERT_TRUE(job.wait_for_output("is ready", ranks));
    const std::string ready = job.process().output();
    std::smatch found;
    ASSERT_TRUE(
        std::regex_search(ready, found, std::regex("worker 2 is ready as process (\\d+)\\.")));
    ::kill(to_parent ? job.process().pid() : std::stoi(found[1]), SIGTERM);
    const Ended ended = job.finish();
    EXPECT_EQ(ended.status, 0) << ended.output;
    ASSERT_TRUE(std::regex_search(ended.output, found, std::regex("stopped at step \\d+\n")));
    EXPECT_EQ(occurrences(ended.output, found[0]), ranks) << ended.output;
  }
}

INSTANTIATE_TEST_SUITE_P(, SpawnedFaults,
                         testing::Combine(testing::ValuesIn(transports_and_nccl()),
                                          testing::Values(Start::spawned)),
                         name_case);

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
    RunningJob job(command(backend(), "kill_forked", victim), start(), ranks);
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
  EXPECT_THAT(ended.output, testing::ContainsRegex("worker 1 caught [A-Za-z]+ blaming -1"));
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

TEST(Mistakes, AVariableThatIsNearlyRightGetsAWarning) {
  const Ended ended =
      run_command(command("shm", "none", 0), {{"COHORT_TIMOUT", "1"}, {"COHORT_OF_A_PLUGIN", "1"}});
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "warning"), 1) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("did you mean \"COHORT_TIMEOUT\"?"));
}

TEST(Mistakes, TooLowALimitOfOpenFilesIsNamed) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "24", "--", "bash", "-c",
                                   R"([ "$RANK" != 0 ] || ulimit -n 24; exec "$0" shm none 0)",
                                   program("fault_job")});
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr("rank 0 has too many open files"));
}

// Starts a job, lets `end` signal its processes, and expects its folder to be left empty.
std::string output_of_signalled_mpi_spawn(const std::function<void(pid_t)>& end) {
  const TempDir folder;
  Process job(command("mpi", "forever", 0),
              {{"COHORT_NPROC_PER_NODE", "2"},
               {"TMPDIR", folder.path()},
               {"OMPI_MCA_btl_vader_backing_directory", folder.path()}});
  EXPECT_TRUE(job.wait_for_output("is ready", 2)) << job.output();
  EXPECT_FALSE(std::filesystem::is_empty(folder.path()));
  for (const pid_t pid : job.descendants()) end(pid);
  const Ended ended = job.wait();
  EXPECT_EQ(ended.survivors, 0);
  EXPECT_TRUE(std::filesystem::is_empty(folder.path())) << ended.output;
  return ended.output;
}

TEST(SpawnedMpi, LeavesNoFilesWhenMpirunIsKilledOrEveryProcessIsToldToEnd) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const auto kill_mpirun = [](pid_t pid) {
    // Open MPI 5's mpirun becomes prterun.
    const std::string name = read_file("/proc/" + std::to_string(pid) + "/comm");
    if (name.starts_with("mpi") || name.starts_with("prte")) ::kill(pid, SIGKILL);
  };
  EXPECT_THAT(output_of_signalled_mpi_spawn(kill_mpirun),
              HasSubstr("ended before the workers did"));
  output_of_signalled_mpi_spawn([](pid_t pid) { ::kill(pid, SIGTERM); });
}

TEST(SpawnedMpi, SaysWhyMpiCouldNotStart) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = run_command(command("mpi", "none", 0),
                                  {{"COHORT_NPROC_PER_NODE", "2"}, {"OMPI_MCA_pml", "absent"}});
  EXPECT_EQ(ended.status, 1);
  // Open MPI 4.1 loses some of its messages on their way to mpirun, so no single one is certain.
  EXPECT_THAT(ended.output, testing::ContainsRegex("said:\n.*(MPI|ORTE)"));
}

TEST(ComposedFaults, ADeathInMidTransferIsNamed) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  RunningJob job(command("shm+gloo", "kill_midway", 1), Start::launched, ranks);
  const std::string output = job.finish().output;
  EXPECT_EQ(occurrences(output, "main caught PeerError blaming 1"), 2) << output;
}

TEST(Stalls, GroupsCalledInConflictingOrdersTimeOut) {
  RunningJob job(command("shm", "crossed", 0), Start::spawned, 2,
                 {{"COHORT_TIMEOUT", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  const std::string output = job.finish().output;
  EXPECT_EQ(occurrences(output, "caught TimeoutError"), 2) << output;
  EXPECT_THAT(output, HasSubstr("is waiting in barrier #1 at fault_job.cpp:"));
  EXPECT_THAT(output, HasSubstr("in the group of rank 1 and rank 0"));
}

TEST(Stalls, ARankStoppedAfterItsLastCallIsNamedAtTheEndOfTheScope) {
  RunningJob job(command("shm", "stop_at_end", 1), Start::spawned, 2,
                 {{"COHORT_TIMEOUT", "1"}, {"COHORT_STARTUP_TIMEOUT", "60"}});
  const Ended ended = job.finish();
  EXPECT_THAT(ended.output, HasSubstr("SpawnError blaming 1"));
  EXPECT_THAT(ended.output,
              HasSubstr("the end of the scope timed out after 1 s, waiting for rank 1"));
}

TEST(Stalls, AWaitInMpiFinalizeGetsAWarningAndMayStillEndWell) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  for (const int victim : {0, 1}) {
    const TempDir folder;
    const std::filesystem::path release = folder.path() / "release";
    RunningJob job(command("mpi", "outstay", victim), Start::launched, ranks,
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
        RunningJob(command("mpi", "outstay", victim), Start::launched, ranks, environment).finish();
    EXPECT_NE(ended.status, 0);
    EXPECT_EQ(occurrences(ended.output,
                          "timed out after 1.5 s, waiting for all ranks to end the "
                          "backend \"mpi\": rank " +
                              std::to_string(victim) + " has not begun"),
              1)
        << ended.output;
  }
  const Ended spawned =
      RunningJob(command("mpi", "hang_at_end", 1), Start::spawned, ranks, environment).finish();
  EXPECT_THAT(spawned.output, HasSubstr("SpawnError blaming 1"));
  EXPECT_THAT(spawned.output, HasSubstr("rank 1 has not begun to exit"));
}

TEST(Stalls, ARunningJobCanBeAskedForItsReport) {
  RunningJob job(command("shm", "hang", 1), Start::spawned, ranks);
  ASSERT_TRUE(job.wait_for_output("is ready", ranks));
  const std::string waiting = "rank 0 and rank 2: is waiting in all_reduce #3 at fault_job.cpp:";
  Ended report;
  for (int attempts = 0; attempts < 100 && report.output.find(waiting) == std::string::npos;
       ++attempts) {
    report = run_command({program("cohort"), "report", std::to_string(job.process().pid())});
  }
  EXPECT_EQ(report.status, 0);
  EXPECT_THAT(report.output, HasSubstr(waiting));
  EXPECT_THAT(report.output,
              HasSubstr("rank 1: is busy outside cohort; its last known call was broadcast #2"));
  const std::string pid = std::to_string(job.process().pid());
  ::kill(job.process().pid(), SIGTERM);
  EXPECT_EQ(job.finish().status, 128 + SIGTERM);
  EXPECT_EQ(run_command({program("cohort"), "report", pid}).status, 1);
}

TEST(Stalls, AJobThatEndsWhileItIsAskedForItsReportIsNotCalledUnresponsive) {
  const detail::Fd listener = detail::listen_on(detail::report_endpoint(::getpid()));
  Process report({program("cohort"), "report", std::to_string(::getpid())});
  EXPECT_TRUE(detail::accept_from(listener.get(), detail::deadline_in(Seconds(60))));
  const Ended ended = report.wait();
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("no job of this user"));
}

TEST(Stalls, CtrlCDuringRendezvousExitsWith130) {
  // The other node never comes.
  RunningJob job(command("auto", "none", 0), Start::spawned, 2,
                 {{"COHORT_NNODES", "2"},
                  {"COHORT_NODE_RANK", "0"},
                  {"COHORT_MASTER_ADDR", "127.0.0.1"},
                  {"COHORT_MASTER_PORT", std::to_string(free_port())},
                  {"COHORT_STALL_WARNING", "0.5"}});
  ASSERT_TRUE(job.wait_for_output("start-up is stalled after 0.5 s, waiting for", 1));
  ::kill(job.process().pid(), SIGINT);
  const Ended ended = job.finish();
  EXPECT_EQ(ended.status, 130);
  EXPECT_THAT(ended.output, HasSubstr("rank 2 and rank 3: has not joined"));
}

TEST(Stalls, RanksThatDisagreeOnChecksAreToldAtStartUp) {
  const Environment common{{"WORLD_SIZE", "2"},
                           {"MASTER_ADDR", "127.0.0.1"},
                           {"MASTER_PORT", std::to_string(free_port())}};
  const auto with = [&](Environment own) { return own.insert(common.begin(), common.end()), own; };
  Process first(command("shm", "none", 0), with({{"RANK", "0"}}));
  Process second(command("shm", "none", 0), with({{"RANK", "1"}, {"COHORT_CHECKS", "off"}}));
  for (Process* process : {&first, &second}) {
    const std::string output = process->wait().output;
    EXPECT_THAT(output, HasSubstr("main caught MismatchError"));
    EXPECT_THAT(output, testing::ContainsRegex("rank 0 has .*checks=on.* rank 1 has .*checks=off"));
  }
}

TEST(Stalls, ACutLinkIsNamedOnBothSides) {
  SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const Ended ended = run_command({source_dir() / "tests/health/cut-link", program("fault_job")});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("worker 0 caught TimeoutError blaming 1"));
  EXPECT_THAT(ended.output, HasSubstr("rank 1: is not responding (stopped or cut off)"));
  EXPECT_THAT(ended.output, HasSubstr("worker 1 caught TimeoutError blaming 0"));
}

}  // namespace
}  // namespace cohort::test
