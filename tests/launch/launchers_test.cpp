// Jobs on one node under real launchers.
#include <csignal>

#include "support/launching.hpp"

namespace cohort::test {
namespace {

const std::string here = (source_dir() / "tests/launch").string();
const Environment mpich_plugins{{"COHORT_PLUGIN_PATH", build_dir() / "lib/mpich"}};

bool has_open_mpi() {
  return has_backend("gloo") && has_backend("mpi") && is_installed("mpirun.openmpi");
}

TEST(Mpirun, RunsEveryBackend) {
  SKIP_UNLESS(has_open_mpi(), "Open MPI and Gloo");
  expect_job(run_command(shell("mpirun.openmpi -n 3 launch_probe gloo,mpi,shm,horovod")),
             "gloo,mpi,shm,horovod", {0, 0, 0});
}

TEST(Mpirun, TwoJobsAtOnceStayApart) {
  SKIP_UNLESS(has_open_mpi(), "Open MPI and Gloo");
  const Ended ended = run_command(shell(R"(
      both 'mpirun.openmpi -n 2 launch_probe auto,gloo' 'mpirun.openmpi -n 3 launch_probe auto,gloo')"));
  expect_job(ended, "shm,gloo", {0, 0});
  expect_job(ended, "shm,gloo", {0, 0, 0});
}

TEST(Mpirun, RefusesPlainVariablesThatWereLeftInTheShell) {
  SKIP_UNLESS(has_open_mpi(), "Open MPI and Gloo");
  for (const std::string backend : {"shm", "mpi"}) {
    expect_refusal(
        run_command(
            shell("RANK=1 WORLD_SIZE=4 MASTER_ADDR=127.0.0.1 mpirun.openmpi -n 2 launch_probe " +
                  backend)),
        {"RANK is \"1\"", "OMPI_COMM_WORLD_RANK", "unset them"});
  }
}

TEST(Mpiexec, ThatGivesNoSizeLeavesItToMpiOrToTheUser) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  const std::string job = "mpiexec.mpich -pmi-port -localhost 127.0.0.1 -n 3 launch_probe ";
  expect_job(run_command(shell(job + "shm,mpi"), mpich_plugins), "shm,mpi", {0, 0, 0});
  expect_job(run_command(shell("WORLD_SIZE=3 " + job + "shm")), "shm", {0, 0, 0});
  expect_job(run_command(shell("cohort run -- env WORLD_SIZE=3 " + job + "shm")), "shm", {0, 0, 0});
  expect_refusal(run_command(shell(job + "shm")), {"PMI_ID", "WORLD_SIZE"});
  // Open MPI takes each of these processes for a world of one.
  expect_refusal(run_command(shell(job + "mpi")), {"PMI_ID", "Open MPI"});
}

TEST(Mpiexec, RunsEveryBackendWithPluginsBuiltForMpich) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  expect_job(
      run_command(shell("mpiexec.mpich -n 3 launch_probe gloo,mpi,shm,horovod"), mpich_plugins),
      "gloo,mpi,shm,horovod", {0, 0, 0});
  EXPECT_THAT(run_command(shell("cohort info"), mpich_plugins).output, HasSubstr("ready; MPICH"));
}

TEST(Mpiexec, TwoJobsAtOnceStayApartThoughTheyHaveNoId) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  const TempDir folder;
  const Words first = shell("mpiexec.mpich -n 2 launch_probe auto hold=$GO");
  Process waiting(first, {{"GO", folder.path() / "go"}});
  ASSERT_TRUE(waiting.wait_for_output("holding", 2)) << waiting.output();
  expect_job(run_command(shell("mpiexec.mpich -n 3 launch_probe auto")), "shm", {0, 0, 0});
  std::filesystem::create_directory(folder.path() / "go");
  expect_job(waiting.wait(), "shm", {0, 0});
}

TEST(Mpi, ThatIsOnlyLoadedLeavesSighupAlone) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  Process job({program("launch_probe"), "auto", "hold=/never"}, mpich_plugins);
  ASSERT_TRUE(job.wait_for_output("holding"));
  ::kill(job.pid(), SIGHUP);
  EXPECT_EQ(job.wait().status, 128 + SIGHUP);
}

TEST(Mpi, SpawnsWithMpich) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  expect_job(run_command(shell("launch_probe mpi nproc_per_node=3"), mpich_plugins), "mpi",
             {0, 0, 0});
}

TEST(Mpi, AnotherMpisLauncherIsAnErrorAndNotSeveralLoneJobs) {
  SKIP_UNLESS(has_mpich() && has_open_mpi(), "MPICH, Open MPI and Gloo");
  expect_refusal(run_command(shell("mpiexec.mpich -n 4 launch_probe mpi")), {"Open MPI", "4"});
  expect_refusal(run_command(shell("mpirun.openmpi -n 2 launch_probe mpi"), mpich_plugins),
                 {"MPICH"});
}

TEST(Mpi, SaysSoUnderALauncherThatCannotStartIt) {
  SKIP_UNLESS(has_backend("mpi"), "the mpi backend");
  for (const char* line : {"cohort run -n 2 -- launch_probe mpi",
                           "cohort run -n 2 --backend horovod -- launch_probe auto",
                           "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 launch_probe mpi"}) {
    expect_refusal(run_command(shell(line)), {"mpirun"});
  }
}

TEST(Horovodrun, GlooModeOnOneNodeWithAStandIn) {
  SKIP_UNLESS(has_backend("gloo") && is_installed("python3"), "Gloo and Python");
  expect_job(run_command(shell(R"(python3 "$HERE/horovodrun_standin.py" 127.0.0.1 \
                                      localhost,localhost launch_probe gloo,auto)"),
                         {{"HERE", here}}),
             "gloo,shm", {0, 0});
}

TEST(Torchrun, RestartsAOneNodeJob) {
  SKIP_UNLESS(has_torchrun() && has_backend("gloo"), "Gloo and COHORT_TEST_TORCH_PREFIX");
  const TempDir folder;
  const Ended ended = run_command(shell(R"(
      torchrun --no-python --nproc-per-node 3 --max-restarts 1 --rdzv-backend c10d \
          --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
          launch_probe gloo,auto fail_once="$TMPDIR/failed")"),
                                  {{"TMPDIR", folder.path()}});
  expect_job(ended, "gloo,shm", {0, 0, 0});
  EXPECT_THAT(ended.output, HasSubstr("the first attempt fails"));
}

TEST(Torchrun, VirtualLocalRanksBecomeRealOnes) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  expect_job(run_command(shell(R"(
      torchrun --no-python --nproc-per-node 2 --virtual-local-rank --rdzv-backend c10d \
          --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 launch_probe shm)")),
             "shm", {0, 0});
}

TEST(Run, StartsAPyTorchScript) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  expect_job(run_command(shell(R"(cohort run -n 2 -- "$PYTHON" "$HERE/all_reduce.py")"),
                         {{"HERE", here}, {"GLOO_SOCKET_IFNAME", "lo"}}),
             "pytorch", {0, 0});
}

}  // namespace
}  // namespace cohort::test
