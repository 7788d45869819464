// The options and the life of a scope.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

std::string refusal(const Options& options, const std::string& backend = "shm") {
  return error_of([&] { const Parallel parallel(backend, options); });
}

TEST(Options, EachInvalidOneIsNamed) {
  EXPECT_THAT(refusal({.nproc_per_node = 0}),
              HasSubstr("nproc_per_node is \"0\", but must be a whole number from 1"));
  EXPECT_THAT(refusal({.nproc_per_node = 1, .nnodes = 2, .node_rank = 2}),
              HasSubstr("node_rank is 2, but must be below nnodes, which is 2"));
  EXPECT_THAT(refusal({.nproc_per_node = 1, .nnodes = 2, .node_rank = 0}),
              HasSubstr("set master_addr"));
  EXPECT_THAT(refusal({.nproc_per_node = 1, .nnodes = 2, .master_addr = "127.0.0.1"}),
              HasSubstr("node_rank must be set"));
  EXPECT_THAT(
      refusal({.nproc_per_node = 1, .nnodes = 2, .node_rank = 0, .master_addr = "127.0.0.1"}),
      HasSubstr("\"shm\" works within one node"));
  EXPECT_THAT(refusal({.master_port = 99999}), HasSubstr("master_port is \"99999\""));
  EXPECT_THAT(refusal({.timeout = -1s}),
              HasSubstr("timeout is \"-1\", but must be a positive time"));
  EXPECT_THAT(refusal({.settings = {{"checks", "maybe"}}}), HasSubstr("must be on or off"));
  EXPECT_THAT(refusal({.settings = {{"cheks", "off"}}}),
              HasSubstr("unknown setting \"cheks\"; did you mean \"checks\"?"));
  EXPECT_THAT(refusal({}, "shm+serial"),
              ContainsRegex("cannot be composed.* starts from the control plane"));
  EXPECT_THAT(error_of([] { initialize("shm", {.nproc_per_node = 2}); }),
              HasSubstr("cannot spawn"));
  EXPECT_THAT(error_of([] { spawn("serial", [](int) {}, {.nproc_per_node = 2}); }),
              HasSubstr("world of one"));
  if (has_backend("mpi")) {
    EXPECT_THAT(
        refusal({.nproc_per_node = 1, .nnodes = 2, .node_rank = 0, .master_addr = "127.0.0.1"},
                "mpi"),
        HasSubstr("start the program with mpirun"));
  }
  EXPECT_FALSE(is_initialized());
}

TEST(Scope, OutsideOneTheProcessIsAWorldOfOne) {
  EXPECT_EQ(get_rank(), 0);
  EXPECT_EQ(get_world_size(), 1);
  EXPECT_EQ(backend(), "serial");
  EXPECT_EQ(all_reduce_value(2.5, Op::avg), 2.5);
  EXPECT_EQ(all_gather_value("text"), std::vector<std::string>{"text"});
  EXPECT_EQ(new_group({0})->broadcast_value(7), 7);
}

TEST(Scope, OutsideOneACollectiveThrowsIfTheLauncherAnnouncesRanks) {
  on_ranks("shm", 2, [](int /*rank*/) {
    finalize();
    EXPECT_EQ(get_world_size(), 1);
    EXPECT_THAT(error_of([] { barrier(); }),
                HasSubstr("outside any scope, but this process is rank"));
    EXPECT_THAT(error_of([] { return DistributedSampler(8).indices(); }), HasSubstr("outside"));
    EXPECT_THAT(error_of([] { one_rank_only([] {}); }), HasSubstr("outside"));
  });
}

TEST(Scope, AWorldThatTheParentTookIsRefusedInItsWorkers) {
  const Communicator parents = world();
  on_ranks("shm", 2, [&](int /*rank*/) {
    EXPECT_THAT(error_of([&] { parents.barrier(); }), HasSubstr("call world()"));
  });
}

TEST(Scope, ANestedOneIsRefusedAndTheFirstGoesOn) {
  {
    const Parallel outer("shm");
    EXPECT_THAT(refusal({}), HasSubstr("cannot be nested"));
    EXPECT_THAT(refusal({.nproc_per_node = 2}), HasSubstr("cannot be nested"));
    EXPECT_EQ(all_reduce_value(3), 3);
  }
  const Parallel spawning("shm", {.nproc_per_node = 2});
  EXPECT_THAT(error_of([] { initialize("shm"); }), HasSubstr("cannot be nested"));
}

TEST(Scope, ACommunicatorThrowsAfterFinalizeAndAnAllocationStaysValid) {
  initialize("shm");
  const Communicator old = world();
  const Communicator group = *new_group({0});
  Allocation<int> memory = allocate<int>(3);
  Work pending = all_reduce_async(memory);
  finalize();
  finalize();
  pending.wait();
  const Parallel next("serial");
  EXPECT_THAT(error_of([&] { old.barrier(); }), HasSubstr("used after finalize"));
  EXPECT_THAT(error_of([&] { static_cast<void>(group.get_rank()); }),
              HasSubstr("used after finalize"));
  memory[2] = 5;
  EXPECT_EQ(std::vector(memory.begin(), memory.end()), (std::vector{0, 0, 5}));
}

TEST(Scope, AutoTakesTheBestBackendOrTheOneInItsSetting) {
  const auto name = [](int /*rank*/) { return backend(); };
  if (const auto all = available_backends(); std::count(all.begin(), all.end(), "nccl") == 0) {
    EXPECT_EQ(spawn("auto", name, {.nproc_per_node = 2}), (std::vector<std::string>{"shm", "shm"}));
  }
  EXPECT_EQ(spawn("auto", name, {.settings = {{"backend", "serial"}}}),
            std::vector<std::string>{"serial"});
  EXPECT_EQ(spawn("shm", name, {.settings = {{"backend", "serial"}}}),
            std::vector<std::string>{"shm"});
}

TEST(Scope, ACallsOwnTimeoutReplacesTheScopesAndTheFailureSticks) {
  on_ranks("shm", 2, [](int rank) {
    if (rank == 0) {
      const int line = __LINE__ + 1;
      const std::string error = error_of<TimeoutError>([] { barrier({.timeout = 100ms}); });
      EXPECT_THAT(error,
                  HasSubstr("scope_test.cpp:" + std::to_string(line) + " timed out after 0.1 s"));
    } else {
      while (job_report().find("failed") == std::string::npos) std::this_thread::sleep_for(10ms);
    }
    EXPECT_THAT(error_of<TimeoutError>([] { barrier(); }), HasSubstr("waiting for rank 1"));
  });
}

TEST(Scope, AnErrorThatADestructorDroppedIsThrownByFinalize) {
  on_ranks("shm", 2, [](int rank) {
    std::vector<int> data(1 + rank);
    static_cast<void>(all_reduce_async(data));
    EXPECT_THAT(error_of<MismatchError>(finalize), HasSubstr("rank 1 passed 2 int32"));
  });
}

TEST(Scope, AChildThatARankForksIsNoRank) {
  on_ranks("shm", 2, [](int /*rank*/) {
    const Communicator comm = world();
    const pid_t child = ::fork();
    if (child == 0)
      ::_exit(!is_initialized() && !error_of([&] { comm.barrier(); }).empty() ? 7 : 1);
    int status = 0;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(WEXITSTATUS(status), 7);
    EXPECT_EQ(all_reduce_value(1), 2);
  });
}

// The first call is running at the fork and the second is queued. A child that ran either would
// write into the job's shared memory as if it were rank 0.
TEST(Scope, AForkedChildDoesNotRunOrWaitForItsParentsAsyncCalls) {
  on_ranks("shm", 2, [](int rank) {
    std::array first{1 + rank};
    std::array second{10 + rank};
    std::array has_forked{0};
    if (rank == 1) recv(has_forked, 0);
    Work running = all_reduce_async(first);
    Work queued = all_reduce_async(second);
    if (rank == 0) {
      const pid_t child = ::fork();
      if (child == 0) {
        ::alarm(30);
        second[0] = 100;
        const bool is_refused = queued.done() && !error_of([&] { queued.wait(); }).empty();
        running = {};
        ::_exit(is_refused ? 7 : 1);
      }
      int status = 0;
      ::waitpid(child, &status, 0);
      EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 7) << status;
      send(has_forked, 1);
    }
    running.wait();
    queued.wait();
    EXPECT_EQ(first[0], 3);
    EXPECT_EQ(second[0], 21);
  });
}

TEST(Scope, AnApplicationsOwnMpiAndCommunicatorAreUsedAndLeftRunning) {
  for (const std::string backend : {"mpi", "horovod"}) {
    SKIP_UNLESS(has_backend(backend), "MPI");
    const Ended ended = run_command({"mpirun", "-n", "4", program("own_mpi_job"), backend});
    EXPECT_EQ(ended.status, 0) << ended.output;
    for (const char* line :
         {"0: [1 of 2 sum 2] [1 of 2 sum 2]", "1: [1 of 2 sum 4] [1 of 2 sum 4]",
          "2: [0 of 2 sum 2] [0 of 2 sum 2]", "3: [0 of 2 sum 4] [0 of 2 sum 4]"}) {
      EXPECT_THAT(ended.output, HasSubstr(line + std::string(" whole 4 then 6")));
    }
  }
}

}  // namespace
}  // namespace cohort::test
