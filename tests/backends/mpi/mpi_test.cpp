// The MPI that this build was configured with. scripts/check-mpi does the like for the others.
#include "os/text.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

Ended launch(int ranks, Words command) {
  command.insert(command.begin(), {MPIEXEC, "-n", std::to_string(ranks)});
  return run_command(command, {{"OMPI_MCA_pml", "ob1"},
                               {"OMPI_MCA_mpi_yield_when_idle", "1"},
                               {"OMPI_MCA_hwloc_base_binding_policy", "none"}});
}

// Runs mpi_threads_job, and expects all of its ranks to keep the rules and to print `outcome`.
std::string expect_of_ranks(int ranks, Words arguments, const std::string& outcome) {
  arguments.insert(arguments.begin(), program("mpi_threads_job"));
  const Ended ended = launch(ranks, arguments);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "kept the rules"), ranks) << ended.output;
  EXPECT_EQ(occurrences(ended.output, outcome), ranks) << ended.output;
  return ended.output;
}

TEST(MpiThreadLevels, AreEachHonoured) {
  expect_of_ranks(2, {"mpi", "single"}, "finished");
  expect_of_ranks(3, {"horovod", "funneled"}, "finished");
  expect_of_ranks(2, {"horovod", "serialized"}, "finished");
  expect_of_ranks(2, {"mpi", "multiple"}, "finished");
}

TEST(MpiThreadLevels, MayDifferBetweenRanks) {
  expect_of_ranks(3, {"mpi", "multiple,funneled,serialized"}, "finished");
}

TEST(MpiThreadLevels, RefuseAScopeOrAWaitOffTheMainThread) {
  expect_of_ranks(2, {"mpi", "funneled", "open_elsewhere"}, "may open a scope");
  EXPECT_THAT(expect_of_ranks(2, {"mpi", "funneled", "wait_elsewhere"}, " caught: "),
              HasSubstr("waited on the wrong thread"));
}

TEST(MpiThreadLevels, HoldWhenTheWatchdogAborts) {
  EXPECT_THAT(expect_of_ranks(2, {"mpi", "funneled", "never_send"}, " caught: "),
              HasSubstr("timed out after 0.2 s"));
}

TEST(MpiThreadLevels, DoNotTimeACallThatCannotBeginYet) {
  expect_of_ranks(2, {"mpi", "single", "compute_past_the_timeout"}, "finished");
}

TEST(MpiThreadLevels, LeaveEveryOperationRightAndMpiIsFinalizedBeforeItsExitHandlers) {
  // LD_PRELOAD cannot hold a path with a space.
  const Ended ended =
      launch(3, {"env", "-C", build_dir() / "tests/backends", "LD_PRELOAD=./libserialized_mpi.so",
                 program("cohort"), "check", "mpi"});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "provides MPI_THREAD_SERIALIZED"), 3);
  EXPECT_THAT(ended.output, HasSubstr("mpi with 3 ranks: passed"));
}

// Runs one row of `cohort check`, with the variables that a line lists.
Ended check_with(const std::string& variables, const Words& more = {}) {
  Words command{"env", "-C", source_dir() / "tests/backends/mpi"};
  for (const Words& words : {detail::split(variables, ' '),
                             Words{program("cohort"), "check", "mpi", "--only", "barrier"}, more}) {
    command.insert(command.end(), words.begin(), words.end());
  }
  // Without a launcher, Open MPI 5 never removes its shared memory segment.
  const TempDir segments;
  return run_command(command, {{"OMPI_MCA_btl_vader_backing_directory", segments.path()}});
}

TEST(MpiSpawn, StaysOnThisNodeInsideAnotherJob) {
  int jobs = 0;
  for (const auto& line :
       detail::split(read_file(source_dir() / "tests/backends/mpi/outer_jobs.txt"), '\n')) {
    if (line.empty() || line.starts_with('#')) continue;
    ++jobs;
    EXPECT_THAT(check_with(line, {"-n", "2"}).output, HasSubstr("2 ranks: passed")) << line;
  }
  EXPECT_GT(jobs, 0);
}

TEST(MpiWorld, IsNotOneRankUnderALauncherThatItCannotReach) {
  for (const char* variables :
       {"PALS_RANKID=0", "ALPS_APP_PE=3", "FLUX_TASK_RANK=0 FLUX_JOB_SIZE=2",
        "MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2"}) {
    const Ended ended = check_with(variables);
    EXPECT_EQ(ended.status, 1) << variables;
    EXPECT_THAT(ended.output, Not(HasSubstr("passed"))) << variables;
    EXPECT_THAT(ended.output, ContainsRegex("mpirun|mpiexec")) << variables;
  }
}

TEST(MpiWorld, IsOneRankWhereTheLauncherStartedOne) {
  EXPECT_THAT(check_with("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1").output, HasSubstr("1 rank: passed"));
}

}  // namespace
}  // namespace cohort::test
