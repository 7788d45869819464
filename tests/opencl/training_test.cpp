// GradientSync and the Coordinator on PoCL's command queues.
#include <array>

#include "opencl/on_pocl.hpp"

namespace cohort::test {
namespace {

// The buckets are kept in `buckets`.
GradientSyncOptions in_device_buckets(std::vector<DeviceAllocation>& buckets,
                                      GradientSyncOptions options) {
  options.allocator = [&](const Communicator& comm, std::size_t count, DataType type) -> Buffer {
    return buckets.emplace_back(comm.allocate_device(count, type));
  };
  return options;
}

// Enqueues all steps behind a gate. With `waits_for_ranks` false, rank 1 starts only afterwards.
void expect_steps_only_enqueue(const GradientSyncOptions& options, bool waits_for_ranks) {
  constexpr int steps = 5;
  const SharedFlag has_enqueued;
  on_ranks("opencl", 2, [&](int rank) {
    const CommandQueue queue;
    const CallOptions call{.stream = queue.get()};
    std::vector<DeviceAllocation> buckets;
    GradientSync sync({{"early", 64}, {"late", 32}}, in_device_buckets(buckets, options));
    EXPECT_EQ(buckets.size(), 2);
    std::vector seen(steps, std::array{std::vector<float>(64), std::vector<float>(32)});
    if (rank == 1 && !waits_for_ranks) has_enqueued.await();
    QueueGate gate(queue);
    for (int step = 0; step < steps; ++step) {
      for (const std::size_t index : {1, 0}) {
        queue.fill(sync.buffer(index), static_cast<float>((10 * step) + index + (2 * rank)));
        sync.ready(index, call);
      }
      EXPECT_TRUE(sync.finish(call));
      for (const std::size_t index : {0, 1}) queue.copy(sync.buffer(index), seen[step][index]);
    }
    has_enqueued.set();
    EXPECT_TRUE(all_equal(peek<float>(sync.buffer(0)), 0));
    gate.open();
    queue.finish();
    for (int step = 0; step < steps; ++step) {
      for (const int index : {0, 1})
        EXPECT_TRUE(all_equal(seen[step][index], (10 * step) + index + 1)) << step;
    }
  });
}

TEST(OpenclTraining, SeveralStepsWaitNeitherForTheQueueNorForOtherRanks) {
  expect_steps_only_enqueue({.bucket_bytes = 0}, false);
}

TEST(OpenclTraining, FindingUnusedParametersDoesNotWaitForTheQueue) {
  expect_steps_only_enqueue({.find_unused = true, .bucket_bytes = 0}, true);
}

TEST(OpenclTraining, ABucketWaitsForEachQueueThatWritesItsGradients) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue slow;
    const CommandQueue quick;
    std::vector<DeviceAllocation> buckets;
    GradientSync sync({{"slow", 64}, {"quick", 32}}, in_device_buckets(buckets, {}));
    EXPECT_EQ(buckets.size(), 1);
    QueueGate gate(slow);
    slow.fill(sync.buffer(0), 2.0F * rank);
    sync.ready(0, {.stream = slow.get()});
    quick.fill(sync.buffer(1), 4.0F * rank);
    sync.ready(1, {.stream = quick.get()});
    sync.finish({.stream = quick.get()});
    std::vector<float> seen(64);
    quick.copy(sync.buffer(0), seen);
    // A reduction that ignored the slow queue would have the time of these round trips to run.
    for (int trip = 0; trip < 50; ++trip) {
      EXPECT_TRUE(all_equal(peek<float>(sync.buffer(0)), 0));
      EXPECT_EQ(all_reduce_value(1), 2);
    }
    gate.open();
    EXPECT_TRUE(all_equal(quick.read<float>(sync.buffer(1)), 2));
    EXPECT_TRUE(all_equal(seen, 1));
  });
}

TEST(OpenclTraining, TheCoordinatorFollowsEachTensorsQueueAndJoins) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue first;
    const CommandQueue second;
    const Buffer a = svm_of(100, -1.0F);
    const Buffer b = svm_of(7, -1.0F);
    const Buffer sent = svm_of(3, -1);
    Coordinator coordinator(world(), {.average_over = AverageOver::active_ranks});
    for (int batch = 0; batch < 2 + rank; ++batch) {
      std::array gates{QueueGate(first), QueueGate(second)};
      first.fill(a, batch + (2.0F * rank));
      second.fill(b, 10.0F * rank);
      first.fill(sent, batch + rank);
      std::vector<Work> works;
      works.reserve(3);
      for (int turn = 0; turn < 2; ++turn) {
        works.push_back(turn == rank
                            ? coordinator.all_reduce("a", a, Op::avg, {.stream = first.get()})
                            : coordinator.all_reduce("b", b, Op::avg, {.stream = second.get()}));
      }
      works.push_back(coordinator.broadcast("sent", sent, 1, {.stream = first.get()}));
      for (QueueGate& gate : gates) gate.open();
      for (Work& work : works) work.wait();
      EXPECT_TRUE(all_equal(peek<float>(a), batch < 2 ? batch + 1 : 4));
      EXPECT_TRUE(all_equal(peek<float>(b), batch < 2 ? 5 : 10));
      EXPECT_TRUE(all_equal(peek<int>(sent), batch + 1));
    }
    EXPECT_EQ(coordinator.join(), 1);
  });
}

}  // namespace
}  // namespace cohort::test
