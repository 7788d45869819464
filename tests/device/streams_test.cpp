// What calls on device buffers promise about streams, on the stand-in. `cohort check` covers the
// results of each operation.
#include <cmath>
#include <numeric>
#include <thread>

#include "check/device_memory.hpp"
#include "check/trial.hpp"
#include "cohort/dlpack.hpp"
#include "support/on_device.hpp"
#include "support/random_programs.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class DeviceBuffers : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(, DeviceBuffers, testing::Values("nccl", "shm"), backend_name);

TEST_P(DeviceBuffers, FollowTheKernelsOnTheirStream) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    run_only_what_is_awaited();
    for (cudaStream_t stream : {new_stream(), cudaStream_t{}, cudaStreamPerThread}) {
      const OnDevice<int> data(1000);
      data.fill_by_kernel(rank + 1, stream);
      all_reduce(data, Op::sum, {.stream = stream});
      EXPECT_TRUE(all_are(data.read_by_kernel(stream), 3));

      data.fill_by_kernel(rank + 10, stream);
      all_reduce_async(data, Op::sum, {.stream = stream}).wait();
      EXPECT_TRUE(all_are(data.peek(), 21));
    }
  });
}

TEST_P(DeviceBuffers, ReachAnotherStreamOnlyThroughOrderStream) {
  on_ranks(GetParam(), 2, [](int) {
    select_device();
    cudaStream_t stream = new_stream();
    cudaStream_t other = new_stream();
    const OnDevice<int> data(1000, 4);
    Gate gate(stream);
    Work work = all_reduce_async(data, Op::sum, {.stream = stream});
    EXPECT_TRUE(all_are(data.read_by_kernel(other), 4));
    EXPECT_FALSE(work.done());
    run_only_what_is_awaited();
    gate.open();
    work.order_stream(other);
    EXPECT_TRUE(all_are(data.read_by_kernel(other), 8));
  });
}

TEST_P(DeviceBuffers, OverlapWithLaterKernelsOnTheirStream) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    cudaStream_t stream = new_stream();
    const OnDevice<int> data(1000, 4);
    if (rank == 1) {
      EXPECT_EQ(all_reduce_value(1), 2);
    }
    // On rank 0 the call below queues behind this one.
    int one = 1;
    const Work earlier = rank == 0 ? all_reduce_async(Buffer(&one, 1)) : Work();
    Work work = all_reduce_async(data, Op::sum, {.stream = stream});
    const Gate long_kernel(stream);
    work.wait();
    EXPECT_TRUE(all_are(data.peek(), 8));
  });
}

TEST_P(DeviceBuffers, NeitherAllocateNorWaitForTheWholeGpuInSteadyState) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    const CallOptions options{.stream = new_stream()};
    const OnDevice<float> data(1000, 0);
    const OnDevice<std::int16_t> shorts(1000, 0);
    const auto step = [&] {
      all_reduce(data, Op::avg, options);
      all_reduce(shorts, Op::bit_or, options);
      all_reduce_async(data, {Op::sum, 0.5}, options).wait();
      rank == 0 ? send_async(data, 1, options).wait() : recv_async(data, 0, options).wait();
      EXPECT_EQ(all_reduce_value(1), 2);
    };
    for (int i = 0; i < 5; ++i) step();
    const standin::Counters before = standin::counters();
    for (int i = 0; i < 40; ++i) step();
    // How many events are in use at once depends on when the watcher looks.
    EXPECT_LE(standin::counters().created - before.created, 4);
    EXPECT_EQ(standin::counters().device_syncs, 0);
  });
}

TEST_P(DeviceBuffers, MoveInPiecesOfBoundedSize) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    constexpr std::size_t count = 5'000'003;
    const auto is_right = [](const std::vector<std::uint32_t>& values) {
      for (std::size_t i = 0; i < count; ++i) {
        if (values[i] != (2 * i) + 1) return false;
      }
      return true;
    };
    const OnDevice<std::uint32_t> data(count);
    std::iota(data.elements(), data.elements() + count, rank);
    std::vector<std::uint32_t> on_host = data.peek();
    all_reduce(data);
    all_reduce(on_host);
    EXPECT_TRUE(is_right(data.read_by_kernel(nullptr)));
    EXPECT_TRUE(is_right(on_host));
    if (backend() == "nccl") return;
    EXPECT_GE(standin::counters().copies, 8);
    EXPECT_GE(standin::counters().copies_in_flight, 2);
  });
}

TEST(StagedBuffers, GiveTheRightResultsAcrossSeveralChunks) {
  on_ranks("shm", 3, [](int) {
    const auto memory = check::make_device_memory();
    const auto expect_right = [&](const check::Case& call) {
      EXPECT_EQ(check::Trial(world(), *memory, call).finish(), "");
    };
    for (int i = COHORT_ALL_REDUCE; i <= COHORT_SEND_RECV; ++i) {
      const auto operation = static_cast<Operation>(i);
      const bool is_whole =
          i >= COHORT_SEND || i == COHORT_ALL_REDUCE || i == COHORT_BROADCAST || i == COHORT_REDUCE;
      expect_right({.operation = operation,
                    .type = DataType::int32,
                    .count = is_whole ? 2'200'003U : 560'003U,
                    .root = 1,
                    .form = i % 2 == 0 ? check::Form::separate : check::Form::in_place_on_odd_ranks,
                    .async = i % 3 == 0,
                    .seed = static_cast<std::uint64_t>(i)});
    }
    expect_right({.count = 600'001, .list = 5});
  });
}

TEST_P(DeviceBuffers, AgreeWithTheModelInRandomPrograms) {
  for (std::uint64_t turn = 0; turn < 6; ++turn) {
    // --gtest_repeat tries further programs.
    static std::uint64_t seed = 0;
    SCOPED_TRACE(++seed);
    Program program(120);
    std::iota(program.begin(), program.end(), seed << 32U);
    const auto run = [&](int) {
      const auto memory = turn % 3 == 2 && backend() == "nccl" ? std::make_unique<check::Memory>()
                                                               : check::make_device_memory();
      Interpreter(*memory).run(program);
    };
    on_ranks(GetParam(), 2 + static_cast<int>(seed % 4), run,
             {.settings = {{"checks", turn == 4 ? "off" : "on"}}});
  }
}

TEST(StagedBuffers, DoNotHoldUpOtherCallsWhileAReceiveIsPending) {
  on_ranks("shm", 2, [](int rank) {
    select_device();
    const OnDevice<int> mine(1000, rank + 1);
    const OnDevice<int> sum(1000);
    for (int round = 0; round < 2; ++round) {
      const OnDevice<int> theirs(1000);
      Work receiving = recv_async(theirs, 1 - rank);
      all_reduce(mine, sum);
      EXPECT_TRUE(all_are(sum.read_by_kernel(nullptr), 3));
      send(mine, 1 - rank);
      receiving.wait();
      EXPECT_TRUE(all_are(theirs.peek(), 2 - rank));
    }
  });
}

TEST_P(DeviceBuffers, CanBeSentToHostBuffersAndBack) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    for (const std::size_t count : {0, 3, 2'500'001}) {
      if (rank == 0) {
        const OnDevice<int> data(count, 5);
        send(data, 1);
        recv(data, 1);
        EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 6));
      } else {
        std::vector<int> data(count);
        recv(data, 0);
        EXPECT_TRUE(all_are(data, 5));
        data.assign(count, 6);
        send(data, 0);
      }
    }
  });
}

TEST_P(DeviceBuffers, AreRefusedWhenMislabelledAndTheScopeStaysUsable) {
  on_ranks(GetParam(), 1, [](int) {
    const Device gpu = select_device();
    std::vector<int> host(4);
    const OnDevice<int> data(4, 1);
    EXPECT_THAT(error_of([&] { all_reduce(Buffer(host.data(), 4, gpu)); }),
                HasSubstr("is host memory"));
    EXPECT_THAT(error_of([&] { all_reduce(host, data); }), HasSubstr("device"));
    cudaSetDevice(1);
    const OnDevice<int> elsewhere(4, 1);
    EXPECT_THAT(error_of([&] { all_reduce(Buffer(elsewhere.data(), 4, DataType::int32, gpu)); }),
                HasSubstr("is on GPU 1"));
    if (backend() == "nccl") {
      EXPECT_THAT(error_of([&] { all_reduce(elsewhere); }), HasSubstr("this rank's is GPU 0"));
    }
    select_device();
    const Device unknown{static_cast<Device::Kind>(77), 0};
    EXPECT_THAT(error_of([&] { all_reduce(Buffer(data.data(), 4, DataType::int32, unknown)); }),
                HasSubstr("this backend takes host and cuda memory"));
    all_reduce_async(data).wait();
  });
}

TEST_P(DeviceBuffers, ComeZeroedFromAllocateDevice) {
  on_ranks(GetParam(), 2, [](int rank) {
    const std::shared_ptr<void> stream = make_stream();
    const auto peek = [](const Buffer& buffer) {
      const auto* first =
          reinterpret_cast<const int*>(standin::view(buffer.data(), buffer.size_bytes()));
      return std::vector(first, first + buffer.count());
    };
    const DeviceAllocation large = allocate_device<int>(rank == 0 ? 0 : 3'000'001);
    EXPECT_EQ(large.device(), Device::cuda(rank));
    EXPECT_TRUE(rank == 0 || all_are(peek(large), 0));

    EXPECT_THAT(error_of([&] {
                  static_cast<void>(allocate_device<int>(rank == 0 ? 4 : std::size_t{1} << 40U));
                }),
                HasSubstr("the device of rank 1 cannot provide 4398046511104 bytes"));
    const DeviceAllocation data = allocate_device<int>(5);
    const OnDevice<int> own(5, rank + 1);
    all_reduce_async(own, data, Op::sum, {.stream = stream.get()}).wait();
    EXPECT_TRUE(all_are(peek(data), 3));
  });
}

TEST(Nccl, OnlyEnqueues) {
  on_ranks("nccl", 2, [](int rank) {
    const CallOptions options{.stream = new_stream()};
    const OnDevice<float> data(2, 1);
    const OnDevice<float> gathered(4);
    const OnDevice<float> received(2);
    const OnDevice<bool> flags(3, rank == 0);
    const std::vector<std::size_t> counts{1, 1};
    Gate gate(static_cast<cudaStream_t>(options.stream));
    all_reduce(data, Op::sum, options);
    all_reduce_list({data.slice(0, 1), data.slice(1, 1)}, {Op::avg, 4, 0.5}, options);
    all_reduce(flags, Op::max, options);
    all_gather(data, gathered, options);
    all_to_all_v(data, received, counts, counts, options);
    send_recv(gathered.slice(0, 2), 1 - rank, received, 1 - rank, options);
    Work work = broadcast_async(data, 0, options);
    work.order_stream(options.stream);
    EXPECT_TRUE(all_are(data.peek(), 1));
    EXPECT_EQ(standin::counters().copies, 0);
    gate.open();
    work.wait();
    EXPECT_TRUE(all_are(received.peek(), 4));
    EXPECT_TRUE(all_are(flags.peek(), true));
  });
}

TEST(Nccl, LaunchesInOneOrderAcrossGroupsAndStreams) {
  on_ranks("nccl", 2, [](int) {
    const Communicator group = *new_group({1, 0});
    cudaStream_t first = new_stream();
    const OnDevice<int> early(10, 1);
    const OnDevice<int> late(10, 1);
    Gate gate(first);
    all_reduce(early, Op::sum, {.stream = first});
    Work work = group.all_reduce_async(late, Op::sum, {.stream = new_stream()});
    for (int i = 0; i < 50 && !work.done(); ++i) std::this_thread::sleep_for(1ms);
    EXPECT_TRUE(all_are(late.peek(), 1));
    gate.open();
    work.wait();
    EXPECT_TRUE(all_are(early.peek(), 2));
    EXPECT_TRUE(all_are(late.peek(), 2));
  });
}

TEST(Nccl, DropsNanFromMinAndMaxOnlyOnDeviceBuffers) {
  on_ranks("nccl", 2, [](int rank) {
    const float value = rank == 0 ? NAN : 1;
    const OnDevice<float> data(1, value);
    all_reduce(data, Op::max);
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 1));
    EXPECT_TRUE(std::isnan(all_reduce_value(value, Op::max)));
  });
}

TEST(Nccl, DoesNotLoseAScaleThatTheElementTypeCannotHold) {
  on_ranks("nccl", 2, [](int) {
    const OnDevice<float16> data(4, 16384.0F);
    all_reduce(data, {Op::sum, 0x1p-14, 0x1p-14});
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 0x1p-13F));
  });
}

TEST(Nccl, EndsTheCommunicatorsOfDroppedGroups) {
  on_ranks("nccl", 2, [](int rank) {
    const OnDevice<int> data(10, 1);
    for (int i = 0; i < 20; ++i) new_group({0, 1})->all_reduce(data, Op::max);
    // Dropping is not collective, although ending a communicator is.
    std::optional<Communicator> group = new_group({0, 1});
    if (rank == 0) group.reset();
    barrier();
    EXPECT_LE(standin::counters().communicators, 5);
  });
}

TEST(Selection, TakesTheLocalRankModuloTheVisibleGpus) {
  ::setenv("CUDA_VISIBLE_DEVICES", "5,2", 1);
  on_ranks("shm", 3, [](int rank) {
    EXPECT_EQ(device(), Device{});
    EXPECT_EQ(select_device(), Device::cuda(rank % 2));
    EXPECT_EQ(device(), Device::cuda(rank % 2));
    int current = -1;
    cudaGetDevice(&current);
    EXPECT_EQ(current, rank % 2);
  });
  on_ranks("nccl", 2, [](int rank) {
    EXPECT_EQ(device(), Device::cuda(rank));
    EXPECT_EQ(new_group({1, 0})->device(), Device::cuda(rank));
  });
  ::unsetenv("CUDA_VISIBLE_DEVICES");
}

TEST(Selection, FollowsTheSettingDeviceIds) {
  for (const std::string backend : {"nccl", "shm"}) {
    const auto expect_chosen = [](int rank) {
      EXPECT_EQ(select_device(), Device::cuda(rank == 0 ? 5 : 2));
      const OnDevice<int> data(4, rank + 1);
      all_reduce_async(data).wait();
      EXPECT_EQ(data.device(), device());
      EXPECT_TRUE(all_are(data.peek(), 3));
    };
    on_ranks(backend, 2, expect_chosen, {.settings = {{"device_ids", "5,2"}}});
    const auto failure_with = [&](int ranks, const std::string& ids) {
      return failure_of(backend, ranks, [](int) { select_device(); },
                        {.settings = {{"device_ids", ids}}});
    };
    EXPECT_THAT(failure_with(2, "1,9"),
                HasSubstr("asks for device 9, but this process sees only 8"));
    EXPECT_THAT(failure_with(3, "0,1"), HasSubstr("lists 2 devices, so local rank 2 has none"));
  }
}

TEST(Selection, ListingAndAutoDoNotStartCudaInTheParent) {
  EXPECT_THAT(available_backends(), testing::Contains("nccl"));
  const auto chosen = [](int ranks) {
    return spawn("auto", [](int) { return backend(); }, {.nproc_per_node = ranks}).front();
  };
  ::setenv("STANDIN_GPUS", "2", 1);
  EXPECT_EQ(chosen(2), "nccl");
  EXPECT_EQ(chosen(3), "shm");
  ::unsetenv("STANDIN_GPUS");
  EXPECT_FALSE(standin::counters().started);
}

TEST(Selection, AParentThatHasStartedCudaDoesNotFork) {
  const auto spawn_after_cuda = [] {
    cudaSetDevice(0);
    std::fputs(error_of([] { spawn("nccl", [](int) {}, {.nproc_per_node = 2}); }).c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(spawn_after_cuda(), testing::ExitedWithCode(0), "CUDA.*Worker");
}

TEST(ManagedMemory, OfADLPackTensorIsOnEachRanksOwnGpu) {
  for (const std::string backend : {"nccl", "shm"}) {
    on_ranks(backend, 2, [](int rank) {
      std::int64_t length = 0;
      DLTensor tensor{nullptr, {kDLCUDAManaged, 0}, 1, {kDLInt, 32, 1}, &length, nullptr, 0};
      EXPECT_EQ(from_dlpack(tensor).device().index, rank);
      const OnDevice<int> memory(4, rank + 1);
      length = 4;
      tensor.data = memory.data();
      all_reduce_async(from_dlpack(tensor)).wait();
      EXPECT_TRUE(all_are(memory.peek(), 3));
    });
  }
}

}  // namespace
}  // namespace cohort::test
