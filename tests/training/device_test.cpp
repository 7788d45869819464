// The training layer on device buffers, against the stand-in for CUDA and NCCL.
#include <deque>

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

INSTANTIATE_TEST_SUITE_P(Each, TrainingOnDevice, testing::Values("nccl", "shm"), backend_name);

}  // namespace
}  // namespace cohort::test
