// Faults under calls that are only enqueued, on PoCL's command queues.
#include <csignal>

#include "opencl/on_pocl.hpp"
#include "support/command.hpp"
#include "support/forked_ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

using RankBody = std::function<void(int rank, const CommandQueue& queue)>;

// Each rank that is left must get an `E`, about `culprit` unless that is -1. Its queue must then
// come to its end, and it must pass `afterwards`. `body` must make a collective before its fault,
// or else a slow rank would get the error from `initialize`.
template <class E>
void expect_failure(int culprit, const testing::Matcher<std::string>& message, const RankBody& body,
                    const RankBody& afterwards = {}, const Options& options = {}) {
  const int port = free_port();
  const auto join = [&](int rank) {
    become_rank(rank, port);
    initialize("opencl", options);
    const CommandQueue queue;
    try {
      body(rank, queue);
      finalize();
      ADD_FAILURE() << "rank " << rank << " got no error";
    } catch (const E& error) {
      EXPECT_THAT(error.what(), message);
      EXPECT_TRUE(culprit < 0 || error.rank() == culprit) << error.rank() << error.what();
    }
    queue.finish();
    finalize();
    if (afterwards) afterwards(rank, queue);
  };
  const std::vector<int> statuses = run_forked(3, join, culprit);
  for (int rank = 0; rank < 3; ++rank) {
    const bool was_killed = rank == culprit && statuses[rank] == 128 + SIGKILL;
    EXPECT_TRUE(statuses[rank] == 0 || was_killed) << "rank " << rank << ": " << statuses[rank];
  }
}

using Fault = std::function<void(Buffer data, const CallOptions& options)>;

// Two calls that work, and then the one that `fault` replaces on rank 2.
RankBody steps_with(const Fault& fault) {
  return [fault](int rank, const CommandQueue& queue) {
    const CallOptions options{.stream = queue.get()};
    const Buffer data = svm_of(1000, 0.0F);
    all_reduce(data, Op::sum, options);
    all_reduce_async(data, Op::sum, options).wait();
    if (rank == 2) return fault(data, options);
    all_reduce(data, Op::sum, options);
    for (int i = 0; i < 100; ++i) all_reduce(data.slice(0, 1), Op::sum, options);
    // Only the abort can end this.
    queue.finish();
    all_reduce_async(data, Op::sum, options).wait();
    ADD_FAILURE() << "wait() returned";
  };
}

void call_broadcast(Buffer data, const CallOptions& options) { broadcast(data, 0, options); }

void pass_fewer(Buffer data, const CallOptions& options) {
  all_reduce(data.slice(0, 999), Op::sum, options);
}

TEST(OpenclFaults, CallsThatDifferAreShownOnEveryRank) {
  const auto expect_mismatch = [](const std::string& text, const Fault& odd_call) {
    expect_failure<MismatchError>(2,
                                  AllOf(HasSubstr("#3 differs between ranks"), HasSubstr(text),
                                        HasSubstr("faults_test.cpp:")),
                                  steps_with(odd_call));
  };
  expect_mismatch("rank 2 passed 999 float32", pass_fewer);
  expect_mismatch("(max)", [](Buffer data, const CallOptions& options) {
    all_reduce_async(data, Op::max, options).wait();
    ADD_FAILURE() << "wait() returned";
  });
  expect_mismatch("rank 2 called broadcast", call_broadcast);
  expect_mismatch("rank 2 called barrier", [](Buffer, const CallOptions&) { barrier(); });
  expect_mismatch("rank 2 passed 1000 float32 (sum)", [](Buffer, const CallOptions&) {
    std::vector<float> on_host(1000);
    all_reduce(on_host);
  });
}

TEST(OpenclFaults, ALongerMessageThanExpectedWritesNothing) {
  Buffer data;
  expect_failure<MismatchError>(
      -1, AllOf(HasSubstr("5 int32 to send"), HasSubstr("4 int32 to recv")),
      [&](int rank, const CommandQueue& queue) {
        data = svm_of(8, rank);
        barrier();
        if (rank == 0) send(data.slice(0, 5), 1, {.stream = queue.get()});
        if (rank == 1) recv_async(data.slice(0, 4), 0, {.stream = queue.get()}).wait();
        barrier();
      },
      [&](int rank, const CommandQueue& queue) {
        EXPECT_TRUE(all_equal(queue.read<int>(data), rank));
      });
}

TEST(OpenclFaults, WithoutChecksTheBackendItselfRefusesCallsThatDiffer) {
  expect_failure<Error>(-1, HasSubstr("made a different call"), steps_with(pass_fewer), {},
                        {.settings = {{"checks", "off"}}});
}

TEST(OpenclFaults, GroupsThatAreCalledInConflictingOrdersFailAtOnce) {
  const RankBody conflict = [](int rank, const CommandQueue& queue) {
    const std::array groups{world(), *new_group({0, 1, 2})};
    const Buffer data = svm_of(10, 0);
    groups.at(rank % 2).all_reduce(data, Op::sum, {.stream = queue.get()});
    groups.at(1 - (rank % 2)).all_reduce_async(data, Op::sum, {.stream = queue.get()}).wait();
    ADD_FAILURE() << "wait() returned";
  };
  expect_failure<TimeoutError>(-1, HasSubstr("deadlock:"), conflict);
  expect_failure<Error>(-1, HasSubstr("in another order"), conflict, {},
                        {.settings = {{"checks", "off"}}});
}

TEST(OpenclFaults, RanksThatEachReceiveBeforeTheySendFailAtOnce) {
  expect_failure<TimeoutError>(-1, HasSubstr("deadlock:"), [](int rank, const CommandQueue& queue) {
    barrier();
    if (rank == 2) return barrier();
    Work receiving = recv_async(svm_of(4, 0), 1 - rank, {.stream = queue.get()});
    send(svm_of(4, 0), 1 - rank, {.stream = queue.get()});
    receiving.wait();
  });
}

TEST(OpenclFaults, AKilledRankIsNamed) {
  expect_failure<PeerError>(2, HasSubstr("rank 2 died"),
                            steps_with([](Buffer, const CallOptions&) { std::raise(SIGKILL); }));
}

TEST(OpenclFaults, AStoppedRankIsNamedAtTheDeadlineOfAnEnqueuedCall) {
  expect_failure<TimeoutError>(
      2, AllOf(HasSubstr("all_reduce #2"), HasSubstr("timed out after 0.2 s, waiting for rank 2")),
      [](int rank, const CommandQueue& queue) {
        const Buffer data = svm_of(1000, 0);
        barrier();
        if (rank == 2) std::raise(SIGSTOP);
        all_reduce(data, Op::sum, {.stream = queue.get(), .timeout = 200ms});
        // Only the abort can end this.
        queue.finish();
        barrier();
      });
}

TEST(OpenclFaults, ARankThatLeavesEarlyIsNamed) {
  expect_failure<PeerError>(2, HasSubstr("rank 2 left its scope early"),
                            steps_with([](Buffer, const CallOptions&) {}));
}

TEST(OpenclFaults, ARankThatThrowsIsQuoted) {
  const auto run = [](int rank) {
    const Fault fault = [](Buffer, const CallOptions&) { throw std::runtime_error("bad batch"); };
    steps_with(fault)(rank, CommandQueue());
  };
  EXPECT_THAT(failure_of("opencl", 3, run), AllOf(HasSubstr("rank 2"), HasSubstr("bad batch")));
}

TEST(OpenclFaults, WorkThatFailsAheadOfACallEndsTheJob) {
  expect_failure<Error>(
      2, AllOf(HasSubstr("failed on rank 2"), HasSubstr("earlier work on a command queue failed")),
      [](int rank, const CommandQueue& queue) {
        const Buffer data = svm_of(1000, 0);
        barrier();
        QueueGate gate(queue);
        all_reduce(data, Op::sum, {.stream = queue.get()});
        gate.open(rank == 2 ? CL_OUT_OF_RESOURCES : CL_COMPLETE);
        queue.finish();
        barrier();
      });
}

TEST(OpenclFaults, ACallThatIsAbortedBeforeItsQueueReachesItNeverRuns) {
  expect_failure<PeerError>(2, HasSubstr("rank 2 died"), [](int rank, const CommandQueue& queue) {
    const Buffer data = svm_of(1000, rank + 1);
    QueueGate gate(queue);
    broadcast(data, 0, {.stream = queue.get()});
    EXPECT_EQ(all_reduce_value(1), 3);
    if (rank == 2) std::raise(SIGKILL);
    try {
      static_cast<void>(all_reduce_value(1));
    } catch (const Error&) {
      gate.open();
      EXPECT_TRUE(all_equal(queue.read<int>(data), rank + 1));
      throw;
    }
  });
}

TEST(OpenclFaults, ANewScopeWorksOnTheSameQueueAndNoneLeavesADescriptorOrAThread) {
  const RankBody again = [](int rank, const CommandQueue& queue) {
    const long descriptors = open_descriptors();
    const long threads = entries_in("/proc/self/task");
    {
      const Parallel parallel("opencl");
      const Buffer data = svm_of(10, rank + 1);
      new_group({2, 1, 0})->all_reduce(data, Op::sum, {.stream = queue.get()});
      EXPECT_TRUE(all_equal(queue.read<int>(data), 6));
    }
    EXPECT_LE(open_descriptors(), descriptors);
    EXPECT_TRUE(comes_true([&] { return entries_in("/proc/self/task") <= threads; }));
  };
  expect_failure<MismatchError>(2, HasSubstr("differs"), steps_with(call_broadcast), again);
}

TEST(OpenclFaults, AScopeThatIsLeftOpenEndsAtExit) {
  const auto exit_in_scope = [] {
    initialize("opencl");
    all_reduce(svm_of(10, 1));
    std::exit(0);
  };
  EXPECT_EXIT(exit_in_scope(), testing::ExitedWithCode(0), testing::Eq(""));
}

}  // namespace
}  // namespace cohort::test
