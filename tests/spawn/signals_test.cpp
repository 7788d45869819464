// Signals to a spawning parent, to its workers, and to the mpirun that it has started.
#include <csignal>
#include <regex>

#include "support/faults.hpp"

namespace cohort::test {
namespace {

TEST_P(SpawnedFaults, NoWorkerSurvivesItsParent) {
  RunningJob job(fault_job(backend(), "forever", 0), start(), ranks);
  ASSERT_TRUE(job.wait_for_output("is ready", ranks));
  ::kill(job.process().pid(), SIGKILL);
  EXPECT_EQ(job.finish().status, 128 + SIGKILL);
}

TEST_P(SpawnedFaults, CtrlCEndsTheJob) {
  RunningJob job(fault_job(backend(), "hang", 1), start(), ranks);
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
    RunningJob job(fault_job(backend(), "preempt", 0), start(), ranks);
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

INSTANTIATE_TEST_SUITE_P(, SpawnedFaults, each_transport(Start::spawned), name_case);

TEST(Stalls, CtrlCDuringRendezvousExitsWith130) {
  // The other node never comes.
  RunningJob job(fault_job("auto", "none", 0), Start::spawned, 2,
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

// Starts a job, lets `end` signal its processes, and expects its folder to be left empty.
std::string output_of_signalled_mpi_spawn(const std::function<void(pid_t)>& end) {
  const TempDir folder;
  Process job(fault_job("mpi", "forever", 0),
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

}  // namespace
}  // namespace cohort::test
