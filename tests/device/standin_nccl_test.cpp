// Shows with direct calls that the stand-in's NCCL has each rule and fault that it is meant to
// have.
#include <nccl.h>

#include <array>
#include <cstdlib>
#include <future>
#include <thread>

#include "support/on_device.hpp"

namespace cohort::test::direct_nccl {
namespace {

using namespace std::chrono_literals;
using Fields = std::map<std::string, std::string>;

void behave_as(int version) { ::setenv("STANDIN_NCCL", std::to_string(version).c_str(), 1); }

ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclSuccess;
  ncclCommGetAsyncError(comm, &state);
  return state;
}

ncclResult_t settle(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) std::this_thread::sleep_for(50us);
  return state_of(comm);
}

ncclConfig_t non_blocking() {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return config;
}

ncclResult_t try_alone(ncclConfig_t config, ncclComm_t& comm) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  const ncclResult_t result = ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  return result == ncclInProgress ? settle(comm) : result;
}

ncclComm_t alone() {
  ncclComm_t comm = nullptr;
  EXPECT_EQ(try_alone(non_blocking(), comm), ncclSuccess);
  return comm;
}

// A communicator of all ranks, which must end up in the state `expected`.
ncclComm_t together(ncclConfig_t config = non_blocking(), ncclResult_t expected = ncclSuccess) {
  ncclUniqueId id{};
  if (get_rank() == 0) ncclGetUniqueId(&id);
  broadcast(Buffer(reinterpret_cast<std::uint8_t*>(id.internal), sizeof id.internal), 0);
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, get_world_size(), id, get_rank(), &config),
            ncclInProgress);
  EXPECT_EQ(settle(comm), expected);
  return comm;
}

void on_gpus(int count, const std::function<void(int)>& body, const Fields& variables = {}) {
  on_ranks("shm", count, [&](int rank) {
    for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
    cudaSetDevice(rank);
    run_only_what_is_awaited();
    body(rank);
    barrier();
  });
}

ncclResult_t start_sum(ConstBuffer in, Buffer out, ncclComm_t comm, cudaStream_t stream = nullptr) {
  return ncclAllReduce(in.data(), out.data(), out.count(), ncclInt32, ncclSum, comm, stream);
}

void sum(Buffer data, ncclComm_t comm, cudaStream_t stream) {
  start_sum(data, data, comm, stream);
  EXPECT_EQ(settle(comm), ncclSuccess);
}

void swap_in_group(ConstBuffer out, Buffer in, int peer, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  ncclRecv(in.data(), in.count(), ncclInt32, peer, comm, stream);
  ncclSend(out.data(), out.count(), ncclInt32, peer, comm, stream);
  ncclGroupEnd();
  EXPECT_EQ(settle(comm), ncclSuccess);
}

// All ranks call this. They poll in step, far more often than any kernel in these tests needs.
bool finishes(cudaStream_t stream) {
  for (int round = 0; round < 20; ++round) {
    cudaStreamQuery(stream);
    barrier();
  }
  return cudaStreamQuery(stream) == cudaSuccess;
}

bool stays_in_progress(ncclComm_t comm) {
  for (int poll = 0; poll < 20; ++poll) state_of(comm);
  return state_of(comm) == ncclInProgress;
}

ncclComm_t split_off(ncclComm_t parent, int color, int key) {
  ncclComm_t child = parent;
  EXPECT_EQ(ncclCommSplit(parent, color, key, &child, nullptr), ncclSuccess);
  EXPECT_EQ(child, nullptr);
  EXPECT_EQ(settle(parent), ncclSuccess);
  return child;
}

TEST(StandinNccl, EndsAProcessThatBreaksARule) {
  std::array<int, 4> host{};
  EXPECT_DEATH(start_sum(host, host, alone()), "not within memory");
  EXPECT_DEATH(start_sum(OnDevice<int>(3), OnDevice<int>(4), alone()), "not within memory");
  const auto overlap = [] {
    const OnDevice<int> data(5);
    start_sum(data, data.slice(1, 4), alone());
  };
  EXPECT_DEATH(overlap(), "overlap");
  const auto use_after_abort = [] {
    ncclComm_t comm = alone();
    ncclCommAbort(comm);
    settle(comm);
  };
  EXPECT_DEATH(use_after_abort(), "after its end");
}

TEST(StandinNccl, KeepsACallOffItsStreamUntilItIsPolled) {
  on_gpus(2, [](int rank) {
    ncclComm_t comm = together();
    const OnDevice<int> data(4, rank + 1);
    EXPECT_EQ(start_sum(data, data, comm), ncclInProgress);
    EXPECT_EQ(start_sum(data, data, comm), ncclInvalidArgument);
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), rank + 1));
    EXPECT_EQ(settle(comm), ncclSuccess);
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 3));

    EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
    ncclSend(data.data(), 4, ncclInt32, rank, comm, nullptr);
    EXPECT_EQ(settle(comm), ncclInvalidUsage);
  });
}

TEST(StandinNccl, WaitsForThePeerOnlyInTheFirstCallOfEachKind) {
  on_gpus(2, [](int rank) {
    ncclComm_t comm = together();
    const OnDevice<int> data(1, 1);
    const auto transfer = [&](int source) {
      return rank == source ? ncclSend(data.data(), 1, ncclInt32, 1 - rank, comm, nullptr)
                            : ncclRecv(data.data(), 1, ncclInt32, 1 - rank, comm, nullptr);
    };
    const std::array<std::function<void()>, 3> calls{[&] { transfer(0); }, [&] { transfer(1); },
                                                     [&] { start_sum(data, data, comm); }};
    for (const bool is_first : {true, false}) {
      for (const auto& call : calls) {
        if (rank == 0) {
          call();
          EXPECT_EQ(stays_in_progress(comm), is_first);
        }
        barrier();
        if (rank == 1) call();
        EXPECT_EQ(settle(comm), ncclSuccess);
      }
    }
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 4));
  });
}

// Both ranks launch in one order, but nothing orders the kernels.
TEST(StandinNccl, StartsUnorderedKernelsInOppositeOrdersUnlessItIsLenient) {
  for (const bool strict : {true, false}) {
    const auto run = [&](int) {
      const std::array comms{together(), together()};
      const std::array streams{new_stream(), new_stream()};
      const OnDevice<int> copied(2, 0);
      for (int i = 0; i < 2; ++i) sum(OnDevice<int>(1, 1), comms.at(i), streams.at(i));
      EXPECT_EQ(finishes(streams[0]), !strict);

      cudaStream_t other = new_stream();
      copied.fill_by_kernel(5, other);
      cudaMemcpyAsync(copied.data(), OnDevice<int>(1, 6).data(), 4, cudaMemcpyDefault, other);
      EXPECT_EQ(copied.read_by_kernel(other), (std::vector{6, 5}));

      // Each abort waits for the whole GPU, and so for the other one.
      std::thread first([&] { ncclCommAbort(comms[0]); });
      ncclCommAbort(comms[1]);
      first.join();
      EXPECT_EQ(cudaStreamSynchronize(streams[0]), cudaSuccess);
    };
    on_gpus(2, run, {{"STANDIN_STRICT", strict ? "1" : "0"}});
  }
}

TEST(StandinNccl, LetsALateKernelCompeteButNotOneThatAnEventOrders) {
  on_gpus(2, [](int) {
    const std::array comms{together(), together()};
    const std::array streams{new_stream(), new_stream()};
    const OnDevice<int> data(1, 1);
    cudaEvent_t event = nullptr;
    cudaEventCreate(&event);
    sum(data, comms[0], streams[0]);
    cudaEventRecord(event, streams[0]);
    cudaStreamWaitEvent(streams[1], event, 0);
    sum(data, comms[1], streams[1]);
    EXPECT_TRUE(all_are(data.read_by_kernel(streams[1]), 4));

    standin::set_wait_for_rival(1h);
    sum(data, comms[0], streams[0]);
    EXPECT_FALSE(finishes(streams[0]));
    sum(data, comms[1], streams[1]);
    EXPECT_FALSE(finishes(streams[0]));
  });
}

TEST(StandinNccl, DeadlocksASendAndAReceiveUnlessTheyAreOneGroup) {
  on_gpus(2, [](int rank) {
    const std::array from{together(), together()};
    const std::array streams{new_stream(), new_stream()};
    const OnDevice<int> out(1, rank + 1);
    const OnDevice<int> in(1, 0);
    for (ncclComm_t comm : from) swap_in_group(out, in, 1 - rank, comm, streams[0]);
    EXPECT_TRUE(all_are(in.read_by_kernel(streams[0]), 2 - rank));

    standin::set_wait_for_rival(1h);
    ncclSend(out.data(), 1, ncclInt32, 1 - rank, from.at(rank), streams[0]);
    ncclRecv(in.data(), 1, ncclInt32, 1 - rank, from.at(1 - rank), streams[1]);
    for (ncclComm_t comm : from) EXPECT_EQ(settle(comm), ncclSuccess);
    EXPECT_FALSE(finishes(streams[1]));
  });
}

TEST(StandinNccl, LaunchesAGroupOfCollectivesAndTransfersBehindAllItsStreams) {
  on_gpus(2, [](int rank) {
    ncclComm_t comm = together();
    const std::array streams{new_stream(), new_stream()};
    const OnDevice<int> total(3, rank + 1);
    const OnDevice<int> out(3, 0);
    const OnDevice<int> in(3, 0);
    out.fill_by_kernel(10 + rank, streams[1]);
    ncclGroupStart();
    start_sum(total, total, comm, streams[0]);
    swap_in_group(out, in, 1 - rank, comm, streams[1]);
    EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
    EXPECT_EQ(settle(comm), ncclSuccess);
    EXPECT_TRUE(all_are(in.read_by_kernel(streams[1]), 11 - rank));
    EXPECT_TRUE(all_are(total.peek(), 3));
    EXPECT_EQ(standin::counters().nccl_groups, 1);
  });
}

TEST(StandinNccl, CanHangInAnAbortWithOrWithoutEndingItsKernels) {
  on_gpus(2, [](int rank) {
    ncclComm_t comm = together();
    const OnDevice<int> data(1 + rank, 1);  // The sizes differ, so the kernels never end.
    sum(data, comm, nullptr);
    standin::inject("ncclCommAbort", rank == 0 ? standin::hang_after_ending_kernels
                                               : standin::hang_without_ending_kernels);
    std::packaged_task abort([comm] { ncclCommAbort(comm); });
    const auto aborted = abort.get_future();
    std::thread(std::move(abort)).detach();
    if (rank == 0) cudaStreamSynchronize(nullptr);
    EXPECT_EQ(aborted.wait_for(30ms), std::future_status::timeout);
    EXPECT_EQ(finishes(nullptr), rank == 0);
  });
}

TEST(StandinNccl, CrashesOnAFinishedGroupInTheReleasesThatDo) {
  const auto second_communicator = [](int version, bool counts) {
    behave_as(version);
    ncclComm_t comm = alone();
    swap_in_group(OnDevice<int>(1), OnDevice<int>(1), 0, comm, nullptr);
    int size = 0;
    if (counts) ncclCommCount(comm, &size);
    alone();
    std::_Exit(0);
  };
  const auto succeeds = testing::ExitedWithCode(0);
  EXPECT_DEATH(second_communicator(22304, false), "still holds an earlier non-blocking group");
  EXPECT_DEATH(second_communicator(22501, false), "still holds an earlier non-blocking group");
  EXPECT_EXIT(second_communicator(22501, true), succeeds, "");
  EXPECT_EXIT(second_communicator(22203, false), succeeds, "");
  EXPECT_EXIT(second_communicator(22602, false), succeeds, "");

  // Before 2.23 it takes a transfer that connects.
  const auto after_transfer = [](int version) {
    return [version](int rank) {
      behave_as(version);
      cudaSetDevice(rank);
      swap_in_group(OnDevice<int>(1), OnDevice<int>(1), 1 - rank, together(), nullptr);
      together();
    };
  };
  EXPECT_THAT(failure_of("shm", 2, after_transfer(21903)), testing::HasSubstr("SIGABRT"));
  on_ranks("shm", 2, after_transfer(21806));
}

TEST(StandinNccl, LosesTheTailOfAnAverageOnOneRankInTheReleasesThatDo) {
  on_gpus(1, [](int) {
    const auto unwritten = [](int version, std::size_t count, ncclRedOp_t op) {
      behave_as(version);
      const OnDevice<float> out(count, 0);
      ncclAllReduce(OnDevice<float>(count, 1).data(), out.data(), count, ncclFloat32, op, alone(),
                    nullptr);
      return std::ranges::count(out.read_by_kernel(nullptr), 0);
    };
    EXPECT_EQ(unwritten(21901, 4097, ncclAvg), 1);
    EXPECT_EQ(unwritten(22903, (1 << 17) + 31, ncclAvg), 31);
    EXPECT_EQ(unwritten(22809, 4096, ncclAvg), 0);
    EXPECT_EQ(unwritten(22809, 4097, ncclSum), 0);
    EXPECT_EQ(unwritten(21806, 4097, ncclAvg), 0);
    EXPECT_EQ(unwritten(22907, 4097, ncclAvg), 0);
  });
}

TEST(StandinNccl, LetsRanksShareAGpuOnlyFromRelease230) {
  on_gpus(2, [](int) {
    cudaSetDevice(0);
    behave_as(23003);
    together(non_blocking(), ncclInvalidUsage);
    ::setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
    together();
    behave_as(22907);
    together(non_blocking(), ncclInvalidUsage);
  });
}

TEST(StandinNccl, CannotConnectToAGpuThatAControlGroupHides) {
  for (const bool confined : {true, false}) {
    on_ranks("shm", 2, [&](int rank) {
      ::setenv("CUDA_VISIBLE_DEVICES", std::to_string(rank).c_str(), 1);
      ::setenv("STANDIN_CONFINED", confined ? "1" : "0", 1);
      behave_as(22809);
      ncclComm_t comm = together();
      const OnDevice<int> data(1, 1);
      start_sum(data, data, comm);
      EXPECT_EQ(settle(comm), confined ? ncclUnhandledCudaError : ncclSuccess);
      EXPECT_STREQ(ncclGetLastError(comm),
                   confined ? "Cuda failure 101 'invalid device ordinal'" : "");
    });
  }
}

TEST(StandinNccl, ChecksTheSettingsThatItsReleaseHas) {
  on_gpus(1, [](int) {
    ncclComm_t comm = nullptr;
    ncclConfig_t config = non_blocking();
    config.minCTAs = 2;
    EXPECT_EQ(try_alone(config, comm), ncclInvalidArgument);
    config.maxCTAs = 4;
    EXPECT_EQ(try_alone(config, comm), ncclSuccess);
    const Fields expected{{"blocking", "0"}, {"minCTAs", "2"}, {"maxCTAs", "4"}};
    EXPECT_EQ(standin::last_config(), expected);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    config.nvlsCTAs = 0;
    EXPECT_EQ(try_alone(config, comm), ncclInvalidArgument);
    behave_as(22606);
    EXPECT_EQ(try_alone(config, comm), ncclSuccess);
    EXPECT_EQ(standin::last_config(), expected);
#endif
    config.netName = "Pigeon";
    EXPECT_EQ(try_alone(config, comm), ncclInvalidUsage);
  });
}

TEST(StandinNccl, SplitsByColorAndKeyOnceAllRanksHaveCalled) {
  on_gpus(3, [](int rank) {
    ncclComm_t parent = together();
    ncclComm_t child = nullptr;
    if (rank != 1) {
      EXPECT_EQ(ncclCommSplit(parent, 7, -rank, &child, nullptr), ncclSuccess);
      EXPECT_TRUE(stays_in_progress(parent));
      EXPECT_EQ(child, nullptr);
    }
    barrier();
    if (rank == 1) {
      EXPECT_EQ(split_off(parent, NCCL_SPLIT_NOCOLOR, 0), nullptr);
      return;
    }
    EXPECT_EQ(settle(parent), ncclSuccess);
    EXPECT_EQ(standin::counters().connection_sets, 2);
    const OnDevice<int> ranks(2);
    ncclAllGather(OnDevice<int>(1, rank).data(), ranks.data(), 1, ncclInt32, child, nullptr);
    EXPECT_EQ(settle(child), ncclSuccess);
    EXPECT_EQ(ranks.read_by_kernel(nullptr), (std::vector{2, 0}));
    EXPECT_EQ(ncclCommDestroy(child), ncclSuccess);
    EXPECT_EQ(standin::counters().connection_sets, 1);
  });
}

TEST(StandinNccl, GivesRelativesOneOrderAndOneAbortUnderSplitShare) {
  on_gpus(2, [](int rank) {
    ncclConfig_t config = non_blocking();
    config.splitShare = 1;
    ncclComm_t parent = together(config);
    const std::array comms{parent, split_off(parent, 0, -rank)};
    EXPECT_EQ(standin::counters().connection_sets, 1);

    // The ranks call in opposite orders, so each sum takes one term from each communicator.
    const std::array data{OnDevice<int>(1, 1), OnDevice<int>(1, 10)};
    for (const int i : {rank, 1 - rank}) sum(data.at(i), comms.at(i), new_stream());
    cudaDeviceSynchronize();
    EXPECT_TRUE(all_are(data[0].peek(), 11));
    EXPECT_TRUE(all_are(data[1].peek(), 11));

    sum(OnDevice<int>(1 + rank), parent, nullptr);
    EXPECT_FALSE(finishes(nullptr));
    ncclCommAbort(comms[1]);
    EXPECT_TRUE(finishes(nullptr));
  });
}

TEST(StandinNccl, HandsOverTheChildOfASplitThatIsAborted) {
  on_gpus(2, [](int rank) {
    ncclComm_t parent = together();
    if (rank == 1) return;
    ncclComm_t child = nullptr;
    ncclCommSplit(parent, 0, 0, &child, nullptr);
    ncclCommAbort(parent);
    EXPECT_EQ(standin::counters().communicators, 1);
    ncclCommAbort(child);
    EXPECT_EQ(standin::counters().communicators, 0);
    EXPECT_EQ(standin::counters().connection_sets, 0);
  });
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)
TEST(StandinNccl, CountsAllocationsAndRegistrationsAndChecksTheirOrder) {
  void* data = nullptr;
  void* handle = nullptr;
  const auto registered = [&] {
    ncclComm_t comm = alone();
    EXPECT_EQ(ncclMemAlloc(&data, 64), ncclSuccess);
    EXPECT_EQ(ncclCommRegister(comm, data, 64, &handle), ncclSuccess);
    return comm;
  };
  on_gpus(1, [&](int) {
    ncclComm_t comm = registered();
    EXPECT_EQ(standin::counters().registered, 1);
    EXPECT_EQ(standin::counters().nccl_allocations, 1);
    EXPECT_EQ(ncclCommDeregister(comm, handle), ncclSuccess);
    EXPECT_EQ(ncclCommDeregister(comm, handle), ncclInvalidUsage);
    EXPECT_EQ(ncclMemFree(data), ncclSuccess);
    EXPECT_EQ(standin::counters().nccl_allocations, 0);
    ncclCommDestroy(registered());
    EXPECT_EQ(standin::counters().registered, 0);
  });
  EXPECT_DEATH((registered(), ncclMemFree(data)), "freed while registered");
  EXPECT_DEATH(ncclMemFree(OnDevice<int>(1).data()), "not from ncclMemAlloc");
  EXPECT_DEATH((behave_as(21806), registered()), "ncclMemAlloc does not exist in NCCL 21806");
}
#endif

TEST(StandinNccl, ReplaysCapturedCallsInOrderWithPlainOnes) {
  on_gpus(2, [](int rank) {
    ncclComm_t comm = together();
    const std::array streams{new_stream(), new_stream()};
    const OnDevice<int> data(5, rank + 1);
    const CapturedGraph graph(streams[0], [&] { sum(data, comm, streams[0]); });
    EXPECT_TRUE(all_are(data.read_by_kernel(streams[0]), rank + 1));
    for (int step = 0; step < 2; ++step) {
      graph.replay();
      sum(data, comm, streams[1]);
    }
    EXPECT_TRUE(all_are(data.read_by_kernel(streams[1]), 3 * 8));
  });
}

TEST(StandinNccl, CannotEndACommunicatorWhileAGraphHoldsIt) {
  on_gpus(3, [](int rank) {
    ncclComm_t comm = together();
    cudaStream_t stream = new_stream();
    const OnDevice<int> data(1, 1);
    std::future<ncclResult_t> ended;
    const CapturedGraph unrelated(stream, [] {});
    {
      const CapturedGraph graph(stream, [&] { sum(data, comm, stream); });
      ended = std::async(std::launch::async, [&] {
        if (rank != 0) return rank == 1 ? ncclCommDestroy(comm) : ncclCommAbort(comm);
        ncclCommFinalize(comm);
        return settle(comm);
      });
      EXPECT_EQ(ended.wait_for(30ms), std::future_status::timeout);
    }
    if (rank == 0) {
      ended.wait();
      ncclCommDestroy(comm);
    }
    EXPECT_EQ(ended.get(), ncclSuccess);
  });
}

TEST(StandinNccl, EndsAProcessThatEndsACaptureBeforeItsCallIsLaunched) {
  const auto end_early = [] {
    ncclComm_t comm = alone();
    cudaStream_t stream = new_stream();
    const OnDevice<int> data(2);
    const CapturedGraph graph(stream, [&] {
      ncclGroupStart();
      swap_in_group(data.slice(0, 1), data.slice(1, 1), 0, comm, stream);
      ncclGroupEnd();
    });
    settle(comm);
  };
  EXPECT_DEATH(end_early(), "a capture began or ended while an NCCL call was in progress");
}

}  // namespace
}  // namespace cohort::test::direct_nccl
