// What the nccl backend does with NCCL's releases, communicators, settings and memory, on the
// stand-in.
#include <nccl.h>

#include <cstdlib>
#include <map>
#include <memory>
#include <optional>
#include <thread>

#include "device/joined_ranks.hpp"
#include "support/command.hpp"
#include "support/on_device.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using testing::Contains;
using testing::Pair;

// Sets a variable for the ranks that are started while it lives.
class RankVariable {
 public:
  RankVariable(const char* name, const std::string& value) : name_(name) {
    ::setenv(name, value.c_str(), 1);
  }
  RankVariable(const RankVariable&) = delete;
  RankVariable& operator=(const RankVariable&) = delete;
  ~RankVariable() { ::unsetenv(name_); }

 private:
  const char* name_;
};

// Runs three processes that open and end their scopes themselves, and returns their error output.
std::string on_joined_ranks(const std::function<void(int)>& body) {
  const int port = free_port();
  testing::internal::CaptureStderr();
  const auto run = [&](int rank) {
    become_rank(rank, port);
    body(rank);
  };
  const std::vector<int> statuses = run_forked(3, run, 0);
  std::string errors = testing::internal::GetCapturedStderr();
  EXPECT_THAT(statuses, testing::Each(0)) << errors;
  return errors;
}

// Each member gives its world rank plus one.
void expect_sum(const Communicator& comm, int expected) {
  const OnDevice<int> data(100, get_rank() + 1);
  comm.all_reduce_async(data).wait();
  EXPECT_TRUE(all_are(data.peek(), expected)) << data.peek()[0];
}

int open_communicators() { return standin::counters().communicators; }

// NCCL's releases.

class NcclRelease : public testing::TestWithParam<int> {
  RankVariable version_{"STANDIN_NCCL", std::to_string(GetParam())};
};

TEST_P(NcclRelease, RunsCallsOnOneCommunicatorAfterAnother) {
  on_ranks("nccl", 3, [](int rank) {
    const Communicator reversed = *world().split(0, -rank);
    expect_sum(world(), 6);
    expect_sum(reversed, 6);
    const OnDevice<int> received(10);
    send_recv(OnDevice<int>(10, rank), (rank + 1) % 3, received, (rank + 2) % 3);
    EXPECT_TRUE(all_are(received.read_by_kernel(nullptr), (rank + 2) % 3));
    expect_sum(reversed, 6);
    if (const auto pair = new_group({2, 0})) expect_sum(*pair, 4);
    expect_sum(*world().split(rank / 2), 3);
    expect_sum(world(), 6);
  });
}

TEST_P(NcclRelease, AbortsACallThatIsStillConnecting) {
  const auto leave_rank_0_alone = [](int rank) {
    barrier();
    if (rank == 0) send(OnDevice<int>(10, 1), 1, {.timeout = 100ms});
    barrier();
  };
  expect_failure<TimeoutError>(-1, testing::_, leave_rank_0_alone, [] {
    const Parallel parallel("nccl");
    expect_sum(world(), 6);
  });
}

// The first of each way in which NCCL keeps a non-blocking call.
INSTANTIATE_TEST_SUITE_P(, NcclRelease, testing::Values(21801, 21901, 22304, 22403, 22602, 22703),
                         testing::PrintToStringParamName());

TEST(NcclAlone, AveragesAndScalesUpToTheLastElementOnTheDevice) {
  const RankVariable version("STANDIN_NCCL", "22809");
  on_ranks("nccl", 1, [](int) {
    cudaStream_t stream = new_stream();
    for (const std::size_t count : {1, 4096, 4097, 8193, (32 * 4100) + 31}) {
      const OnDevice<float> in(count, 8);
      const OnDevice<float> averaged(count, 0);
      const OnDevice<float> scaled(count, 0);
      const OnDevice<float> scattered(count, 0);
      const OnDevice<float16> in_place(2 * count - 1, float16(8.0F));
      // A call that went through the host would wait behind the gate.
      Gate gate(stream);
      all_reduce(in, averaged, Op::avg, {.stream = stream});
      all_reduce(in, scaled, {Op::sum, 0.25}, {.stream = stream});
      reduce_scatter(in, scattered, {Op::avg, 1, 0.5}, {.stream = stream});
      all_reduce(in_place, {Op::sum, 0.5}, {.stream = stream});
      gate.open();
      EXPECT_TRUE(all_are(averaged.read_by_kernel(stream), 8)) << count;
      EXPECT_TRUE(all_are(scaled.peek(), 2)) << count;
      EXPECT_TRUE(all_are(scattered.peek(), 4)) << count;
      EXPECT_TRUE(all_are(in_place.peek(), float16(4.0F))) << count;
    }
  });
}

// Calls.

TEST(NcclCalls, ABatchWithScalesAndTransfersIsOneGroupOnOneCommunicator) {
  on_ranks("nccl", 2, [](int rank) {
    const OnDevice<float> halved(100, 4.0F + (2.0F * static_cast<float>(rank)));
    const OnDevice<double> tripled(100, rank + 1.0);
    const OnDevice<int> sent(100, rank);
    const OnDevice<int> received(100);
    send_recv(OnDevice<int>(100, -1), 1 - rank, received, 1 - rank);  // It connects the ranks.
    const int groups = standin::counters().nccl_groups;
    CallBatch batch;
    batch.recv(received, 1 - rank).all_reduce(halved, {Op::sum, 0.5});
    batch.all_reduce(tripled, {Op::sum, 3.0}).send(sent, 1 - rank).run_async().wait();
    EXPECT_EQ(standin::counters().nccl_groups, groups + 1);
    EXPECT_EQ(open_communicators(), 1);
    EXPECT_TRUE(all_are(halved.peek(), 5));
    EXPECT_TRUE(all_are(tripled.peek(), 9));
    EXPECT_TRUE(all_are(received.peek(), 1 - rank));
  });
}

TEST(NcclCalls, KeepTheOrderOfThePerThreadStream) {
  on_ranks("nccl", 2, [](int rank) {
    run_only_what_is_awaited();
    const OnDevice<int> data(100, 0);
    data.fill_by_kernel(rank + 1, cudaStreamPerThread);
    all_reduce(data, Op::sum, {.stream = cudaStreamPerThread});
    EXPECT_TRUE(all_are(data.read_by_kernel(cudaStreamPerThread), 3));
    CallBatch().all_reduce(data).run({.stream = cudaStreamPerThread});
    EXPECT_TRUE(all_are(data.read_by_kernel(cudaStreamPerThread), 6));
    const CapturedGraph graph(cudaStreamPerThread,
                              [&] { all_reduce(data, Op::sum, {.stream = cudaStreamPerThread}); });
    graph.replay();
    EXPECT_TRUE(all_are(data.read_by_kernel(cudaStreamPerThread), 12));
  });
}

// Groups.

TEST(NcclGroups, OneThatRepeatsItsParentCostsNothing) {
  on_ranks("nccl", 3, [](int rank) {
    std::optional<Communicator> reversed = world().split(0, -rank);
    const Communicator world_again = *new_group({0, 1, 2});
    const Communicator reversed_again = *reversed->split(0);
    EXPECT_EQ(open_communicators(), 2);
    reversed.reset();
    // This split would free the communicator of `reversed` if no group used it.
    expect_sum(*world_again.split(rank), rank + 1);
    EXPECT_EQ(open_communicators(), 3);

    const OnDevice<int> data(10, rank);
    reversed_again.broadcast_async(data, 0).wait();
    EXPECT_TRUE(all_are(data.peek(), 2));
    expect_sum(world_again, 6);
  });
}

TEST(NcclGroups, ShareTheWorldsConnectionsAndOutliveTheirParents) {
  on_ranks("nccl", 4, [](int rank) {
    std::optional<Communicator> three = new_group({3, 1, 0});
    std::optional<Communicator> two;
    if (three) two = three->new_group({0, 2});
    three.reset();
    const Communicator halves = *world().split(rank / 2);
    EXPECT_EQ(open_communicators(), two ? 3 : 2);
    EXPECT_EQ(standin::counters().connection_sets, 1);
    if (two) expect_sum(*two, 5);
    expect_sum(halves, rank < 2 ? 3 : 7);
  });
}

TEST(NcclGroups, DroppedOnesDoNotPileUpAndAllEndWithTheScope) {
  const std::string errors = on_joined_ranks([](int rank) {
    initialize("nccl");
    for (int round = 0; round < 5; ++round) {
      expect_sum(*world().split(rank / 2), 3);
      EXPECT_EQ(open_communicators(), 2);
    }
    finalize();
    EXPECT_EQ(open_communicators(), 0);
  });
  EXPECT_EQ(errors, "");
}

TEST(NcclGroups, DroppingOneWaitsNeitherForOtherRanksNorForTheWorldsCalls) {
  for (const std::string share : {"on", "off"}) {
    const auto body = [](int rank) {
      std::optional<Communicator> reversed = world().split(0, -rank);
      expect_sum(*reversed, 3);
      expect_sum(world(), 3);
      const OnDevice<int> data(10, 1);
      cudaStream_t stream = new_stream();
      Gate gate(stream);
      all_reduce(data, Op::sum, {.stream = stream});
      if (rank == 0) reversed.reset();
      gate.open();
      EXPECT_TRUE(all_are(data.read_by_kernel(stream), 2));
      barrier();
    };
    on_ranks("nccl", 2, body, {.settings = {{"nccl_split_share", share}}});
  }
}

TEST(NcclGroups, HaveTheirOwnConnectionsIfSharingIsOff) {
  const auto body = [](int) {
    std::optional<Communicator> all = new_group({0, 1});
    EXPECT_EQ(standin::counters().connection_sets, 2);
    expect_sum(*all, 3);
    all.reset();
    EXPECT_TRUE(comes_true([] { return standin::counters().connection_sets == 1; }));
  };
  on_ranks("nccl", 2, body, {.settings = {{"nccl_split_share", "OFF"}}});
}

// With NCCL's variable at 0 no abort flag is shared, so each communicator needs its own abort.
TEST(NcclGroups, AFailureEndsTheKernelsOfAllOfThem) {
  for (const std::string share : {"1", "0"}) {
    const RankVariable variable("NCCL_COMM_SPLIT_SHARE_RESOURCES", share);
    expect_failure<PeerError>(2, HasSubstr("rank 2"), [](int rank) {
      const Communicator first = *world().split(0, -rank);
      const Communicator second = *world().split(0, -rank);
      expect_sum(first, 6);
      barrier();
      if (rank == 2) std::raise(SIGKILL);
      first.all_reduce(OnDevice<int>(10, 1));
      EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
      second.barrier();
    });
  }
}

TEST(NcclGroups, ASplitThatFailsOnOneRankEndsOnAll) {
  expect_failure<Error>(2, HasSubstr("ncclCommSplit failed"), [](int rank) {
    if (rank == 2) standin::inject("ncclCommSplit", ncclSystemError);
    static_cast<void>(new_group({2, 1}));
    barrier();
  });
}

// Settings.

TEST(NcclSettings, ReachTheWorldAndItsGroups) {
  const RankVariable from_variable("COHORT_NCCL_MAX_CTAS", "8");
  const auto body = [](int rank) {
    const auto expect_fields = [] {
      EXPECT_THAT(
          standin::last_config(),
          testing::UnorderedElementsAre(Pair("blocking", "0"), Pair("splitShare", "1"),
                                        Pair("minCTAs", "2"), Pair("maxCTAs", "8"),
                                        Pair("cgaClusterSize", "0"), Pair("netName", "Socket")));
    };
    expect_fields();
    expect_sum(*world().split(0, -rank), 3);
    expect_fields();
  };
  on_ranks("nccl", 2, body,
           {.settings = {
                {"nccl_min_ctas", "2"}, {"nccl_cga_cluster_size", "0"}, {"nccl_net", "Socket"}}});
}

TEST(NcclSettings, AMinimumOfCtasWorksWithoutAMaximum) {
  const auto body = [](int) {
    EXPECT_THAT(standin::last_config(), Contains(Pair("minCTAs", "4")));
  };
  on_ranks("nccl", 1, body, {.settings = {{"nccl_min_ctas", "4"}}});
}

std::string start_failure(std::map<std::string, std::string> settings) {
  return failure_of("nccl", 1, [](int) {}, {.settings = std::move(settings)});
}

TEST(NcclSettings, BadValuesAreNamed) {
  const RankVariable version("STANDIN_NCCL", "22403");
  for (const std::string value : {"0", "33", "4x"}) {
    EXPECT_THAT(
        start_failure({{"nccl_max_ctas", value}}),
        HasSubstr("nccl_max_ctas is \"" + value + "\", but must be a whole number from 1 to 32"));
  }
  EXPECT_THAT(start_failure({{"nccl_min_ctas", "9"}, {"nccl_max_ctas", "8"}}),
              HasSubstr("must be at most nccl_max_ctas, which is 8"));
  EXPECT_THAT(start_failure({{"nccl_cga_cluster_size", "9"}}), HasSubstr("from 0 to 8"));
  EXPECT_THAT(start_failure({{"nccl_split_share", "maybe"}}), HasSubstr("must be on or off"));
  EXPECT_THAT(start_failure({{"nccl_net", "Pigeon"}}), HasSubstr("no network named Pigeon"));
}

TEST(NcclSettings, TheTrafficClassNeedsARecentLibraryAndHeaders) {
  {
    const RankVariable version("STANDIN_NCCL", "22501");
    EXPECT_THAT(start_failure({{"nccl_traffic_class", "3"}}),
                HasSubstr("needs NCCL 2.26.2, but this process has loaded NCCL 2.25.1"));
  }
  const RankVariable version("STANDIN_NCCL", "22602");
#if NCCL_VERSION_CODE >= 22602
  const auto body = [](int) {
    EXPECT_THAT(standin::last_config(), Contains(Pair("trafficClass", "3")));
  };
  on_ranks("nccl", 1, body, {.settings = {{"nccl_traffic_class", "3"}}});
#else
  EXPECT_THAT(start_failure({{"nccl_traffic_class", "3"}}), HasSubstr("cohort was built against"));
#endif
}

TEST(NcclSettings, ThoseThatMustAgreeAreCompared) {
  on_joined_ranks([](int rank) {
    if (rank == 2) ::setenv("COHORT_NCCL_MAX_CTAS", "4", 1);
    EXPECT_THAT(error_of([] { initialize("nccl"); }),
                HasSubstr("nccl_max_ctas is unset on rank 0, but 4 on rank 2"));
    EXPECT_EQ(open_communicators(), 0);
  });
}

// Memory.

constexpr bool has_allocator = NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0);

void expect_allocations(int allocated, int registered) {
  EXPECT_EQ(standin::counters().nccl_allocations, has_allocator ? allocated : 0);
  EXPECT_EQ(standin::counters().registered, has_allocator ? registered : 0);
}

TEST(NcclMemory, IsRegisteredUntilAnyThreadReleasesIt) {
  on_ranks("nccl", 2, [](int rank) {
    DeviceAllocation memory = allocate_device<int>(rank == 0 ? 0 : 1000);
    expect_allocations(rank, rank);
    // Releasing memory must not break a capture on another thread.
    cudaStream_t stream = new_stream();
    const CapturedGraph graph(stream, [&] { std::thread([&] { memory = {}; }).join(); });
    expect_allocations(0, 0);
  });
}

TEST(NcclMemory, ComesFromCudaBeforeNcclHasAnAllocator) {
  const RankVariable version("STANDIN_NCCL", "21801");
  on_ranks("nccl", 2, [](int) {
    const DeviceAllocation memory = allocate_device<int>(1000);
    EXPECT_NE(standin::view(memory.data(), memory.size_bytes()), nullptr);
    all_reduce_async(memory).wait();
    expect_allocations(0, 0);
  });
}

TEST(NcclMemory, AFailureOnOneRankLeavesNothingAndTheJobGoesOn) {
  on_ranks("nccl", 2, [](int rank) {
    for (const std::string function : {"ncclMemAlloc", "ncclCommRegister"}) {
      if (rank == 1) standin::inject(has_allocator ? function : "cudaMalloc", ncclSystemError);
      EXPECT_THAT(error_of([] { static_cast<void>(allocate_device<int>(1000)); }),
                  AllOf(HasSubstr("rank 1"), HasSubstr(has_allocator ? function : "cudaMalloc")));
      expect_allocations(0, 0);
      expect_sum(world(), 3);
    }
  });
}

TEST(NcclMemory, OutlivesItsCommunicator) {
  on_joined_ranks([](int) {
    initialize("nccl");
    DeviceAllocation memory = allocate_device<int>(1000);
    finalize();
    expect_allocations(1, 0);
    memory = {};
    expect_allocations(0, 0);
  });
}

// The graph holds up the abort, so NCCL still has the memory registered when it is released.
TEST(NcclMemory, ThatIsReleasedDuringAnAbortIsFreedAfterIt) {
  on_joined_ranks([](int rank) {
    initialize("nccl");
    DeviceAllocation memory = allocate_device<int>(1000);
    all_reduce_async(memory).wait();
    cudaStream_t stream = new_stream();
    std::optional<CapturedGraph> graph;
    graph.emplace(stream, [&] { all_reduce(memory, Op::sum, {.stream = stream}); });
    EXPECT_THROW(static_cast<void>(broadcast_value(1, rank)), MismatchError);
    finalize();
    memory = {};
    EXPECT_EQ(standin::counters().nccl_allocations, has_allocator ? 1 : 0);
    graph.reset();
    EXPECT_TRUE(comes_true([] { return standin::counters().nccl_allocations == 0; }));
  });
}

// Graphs that outlive what they were captured from.

constexpr const char* graph_warning = "a CUDA graph with calls of this scope is still alive";

std::unique_ptr<CapturedGraph> capture_all_reduce(const Communicator& comm) {
  const OnDevice<int> data(10, 1);
  comm.all_reduce_async(data).wait();
  cudaStream_t stream = new_stream();
  return std::make_unique<CapturedGraph>(
      stream, [&] { comm.all_reduce(data, Op::sum, {.stream = stream}); });
}

TEST(NcclGraphs, ThoseDestroyedInTimeLeaveNothing) {
  const std::string errors = on_joined_ranks([](int rank) {
    initialize("nccl");
    std::unique_ptr<CapturedGraph> graph = capture_all_reduce(*world().split(0, -rank));
    // The dropped group's communicator cannot end yet, and this split must not wait for it.
    expect_sum(*world().split(0, -rank), 6);
    EXPECT_EQ(open_communicators(), 3);
    graph.reset();
    finalize();
    EXPECT_EQ(open_communicators(), 0);
  });
  EXPECT_EQ(errors, "");
}

TEST(NcclGraphs, OneThatOutlivesItsScopeGetsAWarningAndHoldsUpNothing) {
  const std::string errors = on_joined_ranks([](int) {
    initialize("nccl");
    std::unique_ptr<CapturedGraph> graph = capture_all_reduce(world());
    finalize();
    EXPECT_EQ(open_communicators(), 1);
    initialize("nccl");
    expect_sum(world(), 6);
    graph.reset();
    EXPECT_TRUE(comes_true([] { return open_communicators() == 1; }));
    finalize();
  });
  EXPECT_EQ(occurrences(errors, graph_warning), 3) << errors;
}

// ncclCommDestroy on the other ranks waits for the rank that has the graph.
TEST(NcclGraphs, OneThatOnlyOneRankKeepsHoldsUpNoOther) {
  const std::string errors = on_joined_ranks([](int rank) {
    initialize("nccl");
    std::unique_ptr<CapturedGraph> graph = capture_all_reduce(world());
    if (rank != 1) graph.reset();
    finalize();
    const Parallel parallel("shm");
    EXPECT_EQ(all_reduce_value(1), 3);
  });
  EXPECT_EQ(occurrences(errors, graph_warning), 1) << errors;
  EXPECT_EQ(occurrences(errors, "another rank keeps a CUDA graph alive"), 2) << errors;
}

}  // namespace
}  // namespace cohort::test
