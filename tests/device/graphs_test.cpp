// Calls that are captured into a CUDA graph and replayed, on the stand-in.
#include <deque>
#include <thread>

#include "device/joined_ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

TEST(Graphs, ReplayBlockingAndAsyncCallsOfSeveralGroups) {
  for (const char* checks : {"on", "off"}) {
    const auto body = [](int rank) {
      cudaStream_t stream = new_stream();
      const CallOptions options{.stream = stream};
      const Communicator reversed = *new_group({1, 0});
      const OnDevice<float> data(100, 0);
      const OnDevice<float> gathered(200);
      const OnDevice<float> received(100);
      const OnDevice<float> copied(100);
      // This is still on the GPU, and polled, while the capture goes on.
      cudaStream_t other = new_stream();
      Gate gate(other);
      all_reduce(copied, Op::max, {.stream = other});
      const CapturedGraph graph(stream, [&] {
        send_recv(data, 1 - rank, received, 1 - rank, options);
        Work gathering = reversed.all_gather_async(data, gathered, options);
        std::this_thread::sleep_for(25ms);
        EXPECT_EQ(all_reduce_value(1), 2);
        gathering.order_stream(stream);
        broadcast_async(received, copied, 1, options).wait();
        all_reduce(data, {Op::sum, 0.5}, options);
      });
      gate.open();
      barrier();
      EXPECT_TRUE(all_are(data.peek(), 0));
      for (int step = 1; step < 4; ++step) {
        data.fill_by_kernel(step + (2.0F * rank), stream);
        graph.replay();
        EXPECT_TRUE(all_are(data.read_by_kernel(stream), step + 1));
        EXPECT_TRUE(all_are(received.peek(), step + 2 - (2 * rank)));
        EXPECT_TRUE(all_are(copied.peek(), step));
        EXPECT_EQ(gathered.peek().front(), step + 2);
        EXPECT_EQ(gathered.peek().back(), step);
        all_reduce_async(data, Op::sum, options).wait();
        EXPECT_TRUE(all_are(data.peek(), 2 * (step + 1)));
      }
    };
    on_ranks("nccl", 2, body, {.settings = {{"checks", checks}}});
  }
}

TEST(Graphs, ReplayAGradientSyncStep) {
  on_ranks("nccl", 2, [](int rank) {
    cudaStream_t stream = new_stream();
    const CallOptions call{.stream = stream};
    std::deque<OnDevice<float>> buckets;
    GradientSyncOptions options{.find_unused = true, .bucket_bytes = 0};
    options.allocator = [&](const Communicator&, std::size_t count, DataType) -> Buffer {
      return buckets.emplace_back(count, 0.0F);
    };
    GradientSync sync({{"a", 64}, {"b", 32}, {"c", 16}}, options);
    float input = 0;
    const auto step = [&] {
      // Autograd runs the backward pass on a thread of its own.
      std::thread([&] {
        select_device();
        for (const std::size_t index : {2, 1, 0}) {
          standin::launch(stream, [&, bucket = buckets[2 - index]] {
            std::fill_n(bucket.elements(), bucket.count(), input + (2.0F * rank));
            return true;
          });
          sync.ready(index, call);
        }
      }).join();
      sync.finish(call);
    };
    const auto expect_averages = [&] {
      for (const auto& bucket : buckets)
        EXPECT_TRUE(all_are(bucket.read_by_kernel(stream), input + 1));
      input += 3;
    };
    step();
    expect_averages();
    const CapturedGraph graph(stream, step);
    for (int i = 0; i < 3; ++i) {
      graph.replay();
      expect_averages();
    }
    step();
    expect_averages();
  });
}

TEST(Graphs, RefuseWhatPassesThroughTheHostAndGoOn) {
  for (const std::string backend : {"nccl", "shm"}) {
    on_ranks(backend, 1, [&](int) {
      select_device();
      const CallOptions options{.stream = new_stream()};
      const OnDevice<int> data(4, 1);
      Coordinator coordinator;
      const CapturedGraph graph(static_cast<cudaStream_t>(options.stream), [&] {
        EXPECT_THAT(error_of([&] { all_reduce(data, Op::bit_xor, options); }),
                    AllOf(HasSubstr("capturing a CUDA graph"),
                          HasSubstr(backend == "nccl" ? "passes through the host"
                                                      : "does not support capture")));
        EXPECT_THAT(error_of([&] { coordinator.all_reduce("a", data, Op::sum, options).wait(); }),
                    HasSubstr("capturing a graph"));
      });
      all_reduce_async(data, Op::bit_xor, options).wait();
    });
  }
}

TEST(Graphs, ACallThatOnlySomeRanksCaptureIsAMismatch) {
  expect_failure<MismatchError>(2, HasSubstr("(sum, captured into a graph)"), [](int rank) {
    const CallOptions options{.stream = new_stream()};
    const OnDevice<int> data(4, 1);
    const auto call = [&] { all_reduce(data, Op::sum, options); };
    rank == 2 ? static_cast<void>(CapturedGraph(static_cast<cudaStream_t>(options.stream), call))
              : call();
    barrier();
  });
}

// The other ranks wait for their GPUs, so only the abort can end the replay.
std::function<void(int)> replays_until(int signal) {
  return [signal](int rank) {
    cudaStream_t stream = new_stream();
    const OnDevice<int> data(4, 0);
    const CapturedGraph graph(
        stream, [&] { all_reduce(data, Op::sum, {.stream = stream, .timeout = 1s}); });
    barrier();
    for (int step = 0; step < 3; ++step) {
      if (rank == 2 && step == 2) std::raise(signal);
      graph.replay();
      EXPECT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
    }
    barrier();
  };
}

TEST(Graphs, AReplayEndsWhenARankDies) {
  expect_failure<PeerError>(2, HasSubstr("rank 2 died"), replays_until(SIGKILL));
}

TEST(Graphs, AReplayEndsAtItsCallsTimeout) {
  expect_failure<TimeoutError>(
      2, AllOf(HasSubstr("all_reduce #1 at graphs_test.cpp"), HasSubstr("timed out after 1 s")),
      replays_until(SIGSTOP));
}

// Each replay waits for the other rank, and together they last longer than the timeout.
TEST(Graphs, SlowReplaysInARowDoNotAddUpToATimeout) {
  on_ranks("nccl", 2, [](int rank) {
    cudaStream_t stream = new_stream();
    const OnDevice<int> data(4, 1);
    const CapturedGraph graph(
        stream, [&] { all_reduce(data, Op::sum, {.stream = stream, .timeout = 1s}); });
    barrier();
    for (int step = 0; step < 6; ++step) {
      if (rank == 1) std::this_thread::sleep_for(300ms);
      graph.replay();
    }
    EXPECT_TRUE(all_are(data.read_by_kernel(stream), 64));
    barrier();
  });
}

}  // namespace
}  // namespace cohort::test
