// Faults under calls that are only enqueued, on the stand-in.
#include <nccl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "support/command.hpp"
#include "support/on_device.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

// Returns each process's status as a shell gives it. The one at `last` is killed if it has stopped.
std::vector<int> run_forked(int count, const std::function<void(int)>& body, int last) {
  std::fflush(nullptr);
  std::vector<pid_t> pids;
  for (int rank = 0; rank < count; ++rank) {
    if (pids.emplace_back(::fork()) != 0) continue;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(60);
    const bool had_failed = testing::Test::HasFailure();
    EXPECT_NO_THROW(body(rank));
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() && !had_failed ? 1 : 0);
  }
  std::vector<int> statuses(count);
  for (int turn = 1; turn <= count; ++turn) {
    const int rank = (last + turn) % count;
    int status = 0;
    while (::waitpid(pids[rank], &status, WUNTRACED) > 0 && WIFSTOPPED(status))
      ::kill(pids[rank], SIGKILL);
    statuses[rank] = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return statuses;
}

// Runs `body` on ranks that join by themselves, so that no supervisor ends the survivors. Each of
// those must get an `E` about `culprit`, and then pass `afterwards`.
template <class E>
void expect_failure(
    int culprit, const testing::Matcher<std::string>& message, const std::function<void(int)>& body,
    const std::function<void()>& afterwards = [] {}) {
  const int port = free_port();
  const auto join = [&](int rank) {
    for (const auto& [name, value] :
         rank_variables(rank, 3, port, {{"LOCAL_RANK", std::to_string(rank)}})) {
      ::setenv(name.c_str(), value.c_str(), 1);
    }
    try {
      initialize("nccl");
      body(rank);
      finalize();
      ADD_FAILURE() << "rank " << rank << " got no error";
    } catch (const E& error) {
      EXPECT_THAT(error.what(), message);
      EXPECT_TRUE(culprit < 0 || error.rank() == culprit) << error.rank() << error.what();
    }
    finalize();
    EXPECT_EQ(standin::counters().communicators, 0);
    afterwards();
  };
  const std::vector<int> statuses = run_forked(3, join, culprit);
  for (int rank = 0; rank < 3; ++rank) {
    const bool was_killed = rank == culprit && statuses[rank] == 128 + SIGKILL;
    EXPECT_TRUE(statuses[rank] == 0 || was_killed) << "rank " << rank << ": " << statuses[rank];
  }
}

// Two calls that work, and then the one that `fault` replaces on rank 2.
std::function<void(int)> steps_with(const std::function<void(Buffer)>& fault) {
  return [fault](int rank) {
    const OnDevice<float> data(1000, 0);
    all_reduce(data);
    all_reduce_async(data).wait();
    if (rank == 2) return fault(data);
    all_reduce(data);
    // The mismatch must be explained although the flight recorder has long moved on.
    for (int i = 0; i < 100; ++i) all_reduce(data.slice(0, 1));
    EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
    all_reduce_async(data).wait();
    ADD_FAILURE() << "wait() returned";
  };
}

void expect_mismatch(const std::string& text, const std::function<void(Buffer)>& odd_call) {
  expect_failure<MismatchError>(
      2,
      AllOf(HasSubstr("#3 differs between ranks"), HasSubstr("1000 float32 on a GPU (sum)"),
            HasSubstr(text), HasSubstr("faults_test.cpp:")),
      steps_with(odd_call));
}

TEST(NcclFaults, CallsThatDifferAreShownOnEveryRank) {
  expect_mismatch("rank 2 passed 999 float32", [](Buffer data) { all_reduce(data.slice(0, 999)); });
  expect_mismatch("rank 2 passed 1000 int32", [](Buffer data) {
    all_reduce_async(Buffer(data.data(), 1000, DataType::int32, data.device())).wait();
  });
  expect_mismatch("on a GPU (max)", [](Buffer data) { all_reduce_async(data, Op::max).wait(); });
  expect_mismatch("prescale 0.5", [](Buffer data) { all_reduce(data, {Op::sum, 0.5}); });
  expect_mismatch("rank 2 called broadcast", [](Buffer data) { broadcast(data); });
  expect_mismatch("rank 2 called barrier", [](Buffer) { barrier(); });
  expect_mismatch("rank 2 passed 1000 float32 (sum)", [](Buffer) {
    std::vector<float> on_host(1000, 7);
    try {
      all_reduce(on_host);
    } catch (const Error&) {
      EXPECT_TRUE(all_are(on_host, 7));
      throw;
    }
  });
}

TEST(NcclFaults, RootsAndUnevenCountsThatDifferAreShown) {
  expect_failure<MismatchError>(
      2, HasSubstr("rank 2 passed 4 int32 on a GPU (root 1)"),
      [](int rank) { broadcast_async(OnDevice<int>(4, 0), rank / 2).wait(); });
  expect_failure<MismatchError>(
      2, HasSubstr("sending [1, 1, 1] and expecting [2, 0, 1]"), [](int rank) {
        const std::vector<std::size_t> even{1, 1, 1};
        const std::vector<std::size_t> odd{2, 0, 1};
        all_to_all_v_async(OnDevice<int>(3, 0), OnDevice<int>(3), even, rank == 2 ? odd : even)
            .wait();
      });
  expect_failure<MismatchError>(
      0, AllOf(HasSubstr("4 int32 to send"), HasSubstr("5 int32 to recv")), [](int rank) {
        if (rank == 0) send(OnDevice<int>(4, 0), 1);
        if (rank == 1) recv(OnDevice<int>(5), 0);
      });
}

TEST(NcclFaults, AKilledRankIsNamed) {
  expect_failure<PeerError>(2, HasSubstr("rank 2 died"),
                            steps_with([](Buffer) { std::raise(SIGKILL); }));
}

TEST(NcclFaults, AStoppedRankIsNamedAtTheDeadlineOfAnEnqueuedCall) {
  expect_failure<TimeoutError>(
      2,
      AllOf(HasSubstr("all_reduce #2"), HasSubstr("timed out after 0.2 s, waiting for rank 2"),
            HasSubstr("not responding")),
      [](int rank) {
        barrier();
        if (rank == 2) std::raise(SIGSTOP);
        all_reduce(OnDevice<float>(1000, 0), Op::sum, {.timeout = 200ms});
        // Only the abort can end this.
        EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
        barrier();
      });
}

TEST(NcclFaults, ARankThatThrowsIsQuoted) {
  const auto run = [](int rank) {
    steps_with([](Buffer) { throw std::runtime_error("bad batch"); })(rank);
  };
  EXPECT_THAT(failure_of("nccl", 3, run), AllOf(HasSubstr("rank 2"), HasSubstr("bad batch")));
}

// Many calls are under way on the others, and the error may name any of them.
TEST(NcclFaults, ARankThatLeavesEarlyIsNamed) {
  expect_failure<PeerError>(2,
                            AllOf(HasSubstr("rank 2 left its scope early, so all_reduce #"),
                                  HasSubstr("its last known call was all_reduce #2 ")),
                            steps_with([](Buffer) {}));
}

TEST(NcclFaults, ErrorsOfNcclAndCudaEndTheJob) {
  const auto expect_cause = [](const std::string& function, int code, const std::string& text) {
    expect_failure<Error>(2, AllOf(HasSubstr("failed on rank 2"), HasSubstr(text)),
                          steps_with([&](Buffer data) {
                            standin::inject(function, code);
                            all_reduce_async(data).wait();
                          }));
  };
  expect_cause("async", ncclRemoteError, "network error");
  expect_cause("ncclAllReduce", ncclSystemError, "ncclAllReduce failed");
  expect_cause("cudaEventQuery", cudaErrorIllegalAddress, "illegal memory access");
}

TEST(NcclFaults, GroupsCalledInConflictingOrdersTimeOut) {
  expect_failure<TimeoutError>(-1, HasSubstr("timed out"), [](int rank) {
    const std::array<Communicator, 2> groups{world(), *new_group({0, 1, 2})};
    const OnDevice<float> data(10, 0);
    groups.at(rank % 2).all_reduce(data, Op::sum, {.timeout = 300ms});
    groups.at(1 - (rank % 2)).all_reduce_async(data, Op::sum, {.timeout = 300ms}).wait();
  });
}

TEST(NcclFaults, AScopeLeftOpenAtExitEndsBeforeCudaDoes) {
  const auto exit_in_scope = [] {
    initialize("nccl");
    all_reduce(OnDevice<int>(10, 1));
    std::exit(0);
  };
  EXPECT_EXIT(exit_in_scope(), testing::ExitedWithCode(0), testing::Eq(""));
}

TEST(NcclFaults, ANewScopeWorksAfterAFailure) {
  const auto again = [] {
    const Parallel parallel("nccl");
    const OnDevice<int> data(10, 1);
    all_reduce_async(data).wait();
    EXPECT_TRUE(all_are(data.peek(), 3));
    EXPECT_EQ(all_reduce_value(2), 6);
  };
  expect_failure<MismatchError>(2, HasSubstr("differs"),
                                steps_with([](Buffer data) { broadcast(data); }), again);
}

}  // namespace
}  // namespace cohort::test
