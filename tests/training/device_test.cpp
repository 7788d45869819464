// The training layer on device buffers, against the stand-in for CUDA and NCCL.
#include <deque>
#include <thread>

#include "support/command.hpp"
#include "support/on_device.hpp"

namespace cohort::test {
namespace {

class TrainingOnDevice : public testing::TestWithParam<std::string> {};

TEST_P(TrainingOnDevice, CoordinatorFollowsEachTensorsStreamAndJoins) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    run_only_what_is_awaited();
    const std::array streams{new_stream(), new_stream()};
    const OnDevice<float> a(100);
    const OnDevice<float> b(7);
    const OnDevice<int> sent(3);
    Coordinator coordinator(world(), {.average_over = AverageOver::active_ranks});
    for (int batch = 0; batch < 2 + rank; ++batch) {
      a.fill_by_kernel(batch + (2.0F * rank), streams[0]);
      b.fill_by_kernel(10.0F * rank, streams[1]);
      sent.fill_by_kernel(batch + rank, streams[0]);
      std::array works{coordinator.all_reduce("a", a, Op::avg, {.stream = streams[0]}),
                       coordinator.all_reduce("b", b, Op::avg, {.stream = streams[1]}),
                       coordinator.broadcast("sent", sent, 1, {.stream = streams[0]})};
      for (Work& work : works) work.wait();
      EXPECT_TRUE(all_are(a.peek(), batch < 2 ? batch + 1 : 4));
      EXPECT_TRUE(all_are(b.peek(), batch < 2 ? 5 : 10));
      EXPECT_TRUE(all_are(sent.peek(), batch + 1));

      const OnDevice<int> whole(2, 6);
      coordinator.all_reduce("whole", whole, Op::avg, {.stream = streams[0]}).wait();
      EXPECT_TRUE(all_are(whole.peek(), 6));
    }
    EXPECT_EQ(coordinator.join(), 1);
  });
}

TEST_P(TrainingOnDevice, CheckpointsFollowTheStream) {
  const TempDir folder;
  on_ranks(GetParam(), 2, [&](int rank) {
    select_device();
    run_only_what_is_awaited();
    auto* const stream = new_stream();
    constexpr std::size_t half = 600;  // A piece takes several chunks.
    const std::vector<std::size_t> whole{2 * half, 2 * half};
    const OnDevice<float> piece(2 * half * half, 0);
    const std::vector<Shard> rows{{"w", piece, {half, 2 * half}, whole, {rank * half, 0}}};
    const std::vector<Shard> columns{{"w", piece, {2 * half, half}, whole, {0, rank * half}}};
    for (const float base : {10.0F, 20.0F}) {
      piece.fill_by_kernel(base + rank, stream);
      if (base == 10) save_sharded(folder.path(), rows, world(), {.stream = stream});
      PendingSave pending = base == 10 ? PendingSave()
                                       : save_sharded_async(folder.path(), rows, SaveFrom::copy,
                                                            world(), {.stream = stream});
      piece.fill_by_kernel(-1, stream);
      pending.wait();
      load_sharded(folder.path(), columns, world(), {.stream = stream});
      std::vector<float> expected(half * half, base);
      expected.resize(2 * half * half, base + 1);
      EXPECT_TRUE(piece.read_by_kernel(stream) == expected);
    }
  });
}

TEST_P(TrainingOnDevice, GradientSyncIsOrderedOnTheStream) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    run_only_what_is_awaited();
    const CallOptions call{.stream = new_stream()};
    auto* const stream = static_cast<cudaStream_t>(call.stream);
    std::deque<OnDevice<float>> buckets;
    GradientSyncOptions options{.find_unused = true, .bucket_bytes = 0};
    options.allocator = [&](const Communicator&, std::size_t count, DataType) -> Buffer {
      return buckets.emplace_back(count, 0.0F);
    };
    GradientSync sync({{"early", 64}, {"late", 32}}, options);
    EXPECT_EQ(sync.buffer(1).data(), buckets[0].data());
    for (int step = 0; step < 3; ++step) {
      for (const std::size_t index : {1, 0}) {
        buckets[1 - index].fill_by_kernel(step + (2.0F * rank), stream);
        sync.ready(index, call);
      }
      sync.finish(call);
      for (const auto& bucket : buckets)
        EXPECT_TRUE(all_are(bucket.read_by_kernel(stream), step + 1));
    }
    options.combine = Combine::adasum;
    EXPECT_THAT(error_of([&] { return GradientSync({{"w", 1}}, options); }),
                HasSubstr("host memory"));
  });
}

// Gradients of 16 elements each, in buckets that the test can reach.
struct DeviceGradients {
  DeviceGradients(std::size_t count, GradientSyncOptions options) {
    options.allocator = [&](const Communicator&, std::size_t elements, DataType) -> Buffer {
      return buckets.emplace_back(elements, 0.0F);
    };
    sync.emplace(std::vector<Parameter>(count, {"w", 16}), options);
  }

  void write_by_kernel(std::size_t index, float value, cudaStream_t stream) const {
    standin::launch(stream, [gradient = sync->buffer(index), value] {
      std::fill_n(reinterpret_cast<float*>(standin::view(gradient.data(), gradient.size_bytes())),
                  16, value);
      return true;
    });
  }

  std::deque<OnDevice<float>> buckets;
  std::optional<GradientSync> sync;
};

TEST_P(TrainingOnDevice, ABucketWaitsForEveryStreamThatWroteIt) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    run_only_what_is_awaited();
    DeviceGradients gradients(4, {});
    cudaStream_t last = new_stream();
    const std::array streams{new_stream(), new_stream(), cudaStreamPerThread, cudaStreamPerThread};
    for (int step = 0; step < 2; ++step) {
      for (std::size_t i = 0; i < streams.size(); ++i) {
        std::thread([&] {
          select_device();
          gradients.write_by_kernel(i, step + (2.0F * rank), streams.at(i));
          gradients.sync->ready(i, {.stream = streams.at(i)});
        }).join();
      }
      gradients.sync->finish({.stream = last});
      EXPECT_TRUE(all_are(gradients.buckets.at(0).read_by_kernel(last), step + 1));
    }
  });
}

// Nobody waits for the call, so the Coordinator's own thread runs it.
TEST_P(TrainingOnDevice, CoordinatorFollowsTheSubmittersPerThreadStream) {
  on_ranks(GetParam(), 2, [](int rank) {
    select_device();
    run_only_what_is_awaited();
    const OnDevice<float> data(100, 0);
    Coordinator coordinator;
    data.fill_by_kernel(rank + 1.0F, cudaStreamPerThread);
    Work work = coordinator.all_reduce("a", data, Op::sum, {.stream = cudaStreamPerThread});
    while (!work.done()) std::this_thread::yield();
    EXPECT_TRUE(all_are(data.peek(), 3));
  });
}

TEST(TrainingOnNccl, NoStepWaitsForTheGpu) {
  const auto body = [](int rank) {
    cudaStream_t stream = new_stream();
    const CallOptions call{.stream = stream, .timeout = std::chrono::seconds(10)};
    DeviceGradients gradients(3, {.find_unused = true, .bucket_bytes = 0});
    Coordinator coordinator;
    const OnDevice<int> named(4, rank + 1);
    std::vector<Work> works;
    Gate gate(stream);
    for (int step = 0; step < 3; ++step) {
      for (const std::size_t index : {2, 1, 0}) {
        gradients.write_by_kernel(index, step + (2.0F * rank), stream);
        gradients.sync->ready(index, call);
      }
      gradients.sync->finish(call);
      EXPECT_EQ(all_reduce_value(step, Op::sum, call), 2 * step);
      works.push_back(coordinator.all_reduce("named", named, Op::sum, call));
      works.back().order_stream(stream);
    }
    for (const auto& bucket : gradients.buckets) EXPECT_TRUE(all_are(bucket.peek(), 0));
    EXPECT_FALSE(works.back().done());
    gate.open();
    for (const auto& bucket : gradients.buckets)
      EXPECT_TRUE(all_are(bucket.read_by_kernel(stream), 3));
    EXPECT_TRUE(all_are(named.peek(), 12));
  };
  on_ranks("nccl", 2, body);
}

INSTANTIATE_TEST_SUITE_P(Each, TrainingOnDevice, testing::Values("nccl", "shm"), backend_name);

}  // namespace
}  // namespace cohort::test
