// Workers, forked and re-executed, and what they leave of the parent.
#include <unistd.h>

#include <csignal>
#include <future>
#include <latch>
#include <thread>

#include "support/capture.hpp"
#include "support/command.hpp"
#include "support/launching.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

int changed_by_parent = 0;

std::string greet(int local_rank, const std::string& text, int extra) {
  if (extra < 0 && local_rank == 1) throw std::invalid_argument("negative");
  return text.substr(0, 3) +
         std::to_string(all_reduce_value(local_rank) + extra + changed_by_parent + text.size());
}

const Worker greeter("greeter", greet);

class Spawn : public testing::TestWithParam<std::string> {};

TEST_P(Spawn, ALambdaSeesItsCapturesAndResultsComeInRankOrder) {
  const std::vector<int> captured{10, 20, 30};
  Parallel parallel(GetParam(), {.nproc_per_node = 3});
  const auto work = [&](int local_rank, std::unique_ptr<int> offset) {
    EXPECT_EQ(backend(), GetParam());
    // Later ranks finish first, and one result is larger than any socket's buffer.
    const int sum = all_reduce_value(captured[local_rank]);
    std::this_thread::sleep_for(std::chrono::milliseconds(10 * (2 - local_rank)));
    return std::vector<int>(local_rank == 1 ? 1 << 20 : local_rank, sum + *offset + get_rank());
  };
  for (const int offset : {0, 100}) {
    const auto results = parallel.run(work, std::make_unique<int>(offset));
    EXPECT_TRUE(results == (std::vector<std::vector<int>>{
                               {}, std::vector(1 << 20, 61 + offset), {62 + offset, 62 + offset}}));
  }
}

TEST_P(Spawn, WorkersSeeTheUsualVariables) {
  const auto variables =
      spawn(GetParam(), [](int) { return detail::current_environment(); }, {.nproc_per_node = 2});
  EXPECT_EQ(variables[1].at("RANK"), "1");
  EXPECT_EQ(variables[1].at("LOCAL_RANK"), "1");
  EXPECT_EQ(variables[0].at("WORLD_SIZE"), "2");
  EXPECT_EQ(variables[0].at("MASTER_ADDR"), "127.0.0.1");
  EXPECT_EQ(variables[0].at("MASTER_PORT"), variables[1].at("MASTER_PORT"));
}

TEST_P(Spawn, AWorkerIsAFreshCopyOfTheProgramEvenFromAParentWithThreads) {
  changed_by_parent = 1000;
  std::promise<void> release;
  std::thread other([&] { release.get_future().wait(); });
  Parallel parallel(GetParam(), {.nproc_per_node = 2});
  EXPECT_EQ(parallel.run(greeter, std::string(1'000'000, 'a'), 4),
            std::vector<std::string>(2, "aaa1000005"));
  EXPECT_THAT(error_of<SpawnError>([&] { parallel.run(greeter, "", -1); }),
              HasSubstr("rank 1 threw an exception: negative"));
  release.set_value();
  other.join();
  changed_by_parent = 0;
}

TEST_P(Spawn, AProgramLinkedToOpenBlasForksWithoutAWarning) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "OpenBLAS is not built with the sanitizer";
#endif
  SKIP_UNLESS(std::filesystem::exists(program("openblas_job")), "OpenBLAS");
  EXPECT_EQ(run_command({program("openblas_job"), GetParam()}).output, "1792 1792 2304\n");
}

INSTANTIATE_TEST_SUITE_P(, Spawn, testing::ValuesIn(backends()), backend_name);

TEST(Spawning, AWorkerRunsInPlaceInAJoinedJob) {
  EXPECT_EQ(spawn("serial", greeter, {}, "abcd", 1), std::vector<std::string>{"abc5"});
}

TEST(Spawning, AnExitBeforeTheFunctionReturnsIsAFailure) {
  const auto quit = [](int rank) {
    if (rank == 1) ::_exit(0);
  };
  try {
    spawn("shm", quit, {.nproc_per_node = 2});
    ADD_FAILURE() << "nothing was thrown";
  } catch (const SpawnError& error) {
    EXPECT_EQ(error.rank(), 1);
    EXPECT_STREQ(error.what(), "cohort: rank 1 exited with status 0 before its function returned");
  }
}

TEST(Spawning, TheParentKeepsItsEnvironmentAndSignalHandlers) {
  const auto handlers = [] {
    std::vector<void (*)(int)> found;
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGCHLD, SIGPIPE}) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      found.push_back(action.sa_handler);
    }
    return found;
  };
  // With this disposition the kernel would reap the workers before their parent could.
  const auto previous = std::signal(SIGCHLD, SIG_IGN);
  const auto before = std::pair(detail::current_environment(), handlers());
  for (const std::string& backend : backends()) {
    on_ranks(backend, 2, [&](int) {
      if (backend == "shm" || backend == "gloo") {
        EXPECT_EQ(handlers(), before.second);
      }
    });
  }
  EXPECT_EQ(std::pair(detail::current_environment(), handlers()), before);
  std::signal(SIGCHLD, previous);
}

TEST(Spawning, ForkingAfterMpiHasStartedIsRefusedAndNamesTheOtherForm) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  on_ranks("mpi", 1, [](int /*rank*/) {
    finalize();
    Parallel parallel("shm", {.nproc_per_node = 2});
    EXPECT_THAT(
        error_of([&] { parallel.run([](int) {}); }),
        HasSubstr(
            "after MPI has started in this process; spawn before that, or run a cohort::Worker"));
    EXPECT_EQ(parallel.run(greeter, "x", 0), std::vector<std::string>(2, "x2"));
  });
}

#if !defined(__SANITIZE_THREAD__)  // It cannot follow a fork with threads.
TEST(Spawning, OtherThreadsGetOneWarning) {
  // A thread that is still starting holds a lock of AddressSanitizer's: the very hazard in
  // question.
  std::latch started(1);
  std::latch release(1);
  std::thread other([&] {
    started.count_down();
    release.wait();
  });
  started.wait();
  const std::string errors = stderr_of([] {
    for (int i = 0; i < 2; ++i) on_ranks("shm", 2, [](int) { EXPECT_EQ(all_reduce_value(1), 2); });
  });
  EXPECT_EQ(occurrences(errors, "with 1 other thread"), 1);
  release.count_down();
  other.join();
}
#endif

TEST(SpawnedMpi, SaysWhyMpiCouldNotStart) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = run_command(fault_job("mpi", "none", 0),
                                  {{"COHORT_NPROC_PER_NODE", "2"}, {"OMPI_MCA_pml", "absent"}});
  EXPECT_EQ(ended.status, 1);
  // Open MPI 4.1 loses some of its messages on their way to mpirun, so no single one is certain.
  EXPECT_THAT(ended.output, ContainsRegex("said:\n.*(MPI|ORTE)"));
}

TEST(SpawnedMpi, QuotesALauncherThatCannotStartOnce) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = run_command(
      fault_job("mpi", "none", 0),
      {{"COHORT_NPROC_PER_NODE", "2"}, {"OMPI_MCA_state", "absent"}, {"PRTE_MCA_state", "absent"}});
  EXPECT_THAT(ended.output, HasSubstr("ended before the workers did"));
  EXPECT_EQ(occurrences(ended.output, " said:\n"), 1) << ended.output;
}

TEST(MpiLimits, ASpawnNamesALimitThatKeepsMpiFromStarting) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = run_command(
      {"bash", "-c", R"(ulimit -c 0 -f 1024; exec "$0" mpi none)", program("supervised_job")},
      {{"COHORT_NPROC_PER_NODE", "2"}, {"COHORT_STARTUP_TIMEOUT", "5"}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("main caught .*a file is 1024 KiB .ulimit -f"));
}

TEST(Spawning, InsideAJobJoinsItIfTheCountsMatchAndRefusesOtherwise) {
  expect_job(run_command(shell("cohort run -n 2 -- launch_probe shm nproc_per_node=2")), "shm",
             {0, 0});
  expect_refusal(run_command(shell("cohort run -n 2 -- launch_probe shm nproc_per_node=3")),
                 {"nproc_per_node is 3"});
  expect_job(run_command(shell("cohort run -n 1 -- launch_probe shm nproc_per_node=3")), "shm",
             {0, 0, 0});
}

}  // namespace
}  // namespace cohort::test
