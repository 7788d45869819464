// Faults under calls that are only enqueued, on the stand-in.
#include <nccl.h>

#include <csignal>

#include "device/joined_ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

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

// The two groups share connections, so the calls would be paired wrongly, and look alike.
TEST(NcclFaults, GroupsCalledInConflictingOrdersFailAtOnce) {
  expect_failure<TimeoutError>(1,
                               AllOf(HasSubstr("deadlock: "), HasSubstr("different orders"),
                                     HasSubstr("rank 1: at faults_test.cpp:")),
                               [](int rank) {
                                 const std::array<Communicator, 2> groups{world(),
                                                                          *new_group({0, 1, 2})};
                                 const OnDevice<float> data(10, 0);
                                 for (const Communicator& group : groups) group.all_reduce(data);
                                 groups.at(rank % 2).all_reduce(data);
                                 groups.at(1 - (rank % 2)).all_reduce_async(data).wait();
                                 ADD_FAILURE() << "wait() returned";
                               });
}

TEST(NcclFaults, TransfersThatWaitForEachOtherAreNamed) {
  const auto warmed_up = [](int rank) {
    const OnDevice<int> data(20, 1);
    if (rank < 2) send_recv(data.slice(0, 10), 1 - rank, data.slice(10, 10), 1 - rank);
    all_reduce(data);
    return data;
  };
  const auto advice = AllOf(HasSubstr("deadlock: "), HasSubstr("send_recv or in a CallBatch"));
  expect_failure<TimeoutError>(-1, advice, [&](int rank) {
    const OnDevice<int> data = warmed_up(rank);
    if (rank == 2) return barrier();
    Work receiving = recv_async(data.slice(0, 10), 1 - rank);
    send(data.slice(10, 10), 1 - rank);
    receiving.wait();
  });
  expect_failure<TimeoutError>(-1, advice, [&](int rank) {
    const OnDevice<int> data = warmed_up(rank);
    if (rank == 0) send(data, 1);
    all_reduce(data);
    if (rank == 1) recv(data, 0);
    barrier();
  });
  // A batch runs its collectives first.
  expect_failure<TimeoutError>(-1, advice, [&](int rank) {
    const OnDevice<int> data = warmed_up(rank);
    if (rank == 0) CallBatch().send(data.slice(0, 10), 1).all_reduce(data.slice(10, 10)).run();
    if (rank == 1) recv(data.slice(0, 10), 0);
    if (rank != 0) all_reduce(data.slice(10, 10));
    barrier();
  });
  // Its second send waits for its first receive.
  expect_failure<TimeoutError>(-1, advice, [&](int rank) {
    const OnDevice<int> data = warmed_up(rank);
    const Buffer there = data.slice(0, 10);
    const Buffer back = data.slice(10, 10);
    if (rank == 0) CallBatch().send(there, 1).send(there, 1).recv(back, 1).run_async().wait();
    if (rank == 1) {
      recv(there, 0);
      recv(there, 0);
      send_async(back, 0).wait();
    }
    barrier();
  });
}

TEST(NcclFaults, CollectivesThatAreBatchedDifferentlyAreShown) {
  expect_failure<MismatchError>(2, HasSubstr("in a batch of 2 collectives"), [](int rank) {
    const OnDevice<int> data(20, 1);
    if (rank == 2) {
      all_reduce(data.slice(0, 10));
      all_reduce(data.slice(10, 10));
    } else {
      CallBatch().all_reduce(data.slice(0, 10)).all_reduce(data.slice(10, 10)).run();
    }
    barrier();
  });
}

// In one case the application waits for its GPU, and in the other the scope's end waits for NCCL.
TEST(NcclFaults, AnAbortThatHangsEndsTheProcessWithTheCause) {
  for (const int hang :
       {standin::hang_without_ending_kernels, standin::hang_after_ending_kernels}) {
    const int port = free_port();
    const TempDir folder;
    const std::string log = folder.path() / "rank-1";
    const auto body = [&](int rank) {
      become_rank(rank, port);
      ASSERT_NE(std::freopen(rank == 1 ? log.c_str() : "/dev/null", "w", stderr), nullptr);
      ::setenv("COHORT_ABORT_TIMEOUT", "300ms", 1);
      initialize("nccl");
      const OnDevice<float> data(1000, 0);
      all_reduce_async(data).wait();
      const Communicator other = *new_group({0, 1, 2});
      standin::inject("ncclCommAbort", hang);
      if (rank != 2) all_reduce(data);
      // Rank 2 dies only once the others have enqueued their calls.
      std::array<int, 1> word{};
      try {
        if (rank != 2) other.send(word, 2);
      } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): the death may come first.
      }
      for (int peer = 0; rank == 2 && peer < 2; ++peer) other.recv(word, peer);
      if (rank == 2) std::raise(SIGKILL);
      cudaStreamSynchronize(nullptr);
      finalize();
      std::_Exit(7);
    };
    EXPECT_THAT(run_forked(3, body, 2), ElementsAre(1, 1, 128 + SIGKILL));
    EXPECT_THAT(read_file(log),
                AllOf(HasSubstr("rank 2 died"),
                      HasSubstr("has not stopped on rank 1 after 0.3 s (abort_timeout)")));
  }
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
