// What calls on device buffers promise about the order of work, on PoCL's real command queues.
#include <filesystem>
#include <numeric>
#include <thread>

#include "cohort/dlpack.hpp"
#include "opencl/on_pocl.hpp"
#include "support/command.hpp"

namespace cohort::test {
namespace {

// More than a socket holds, so that a send cannot end before its receive has begun.
constexpr std::size_t large_count = 4'000'003;

TEST(OpenclQueues, ACallRunsBetweenTheEarlierAndTheLaterWorkOfItsQueue) {
  on_ranks("opencl", 2, [](int rank) {
    for (const CommandQueue& queue : {CommandQueue(), CommandQueue::own()}) {
      const Buffer data = svm_of(1000, 0);
      std::vector<int> seen(1000);
      QueueGate gate(queue);
      queue.fill(data, rank + 1);
      all_reduce(data, Op::sum, {.stream = queue.get()});
      queue.copy(data, seen);
      queue.fill(data, rank + 10);
      Work work = all_reduce_async(data, Op::sum, {.stream = queue.get()});
      gate.open();
      work.wait();
      EXPECT_TRUE(all_equal(seen, 3));
      EXPECT_TRUE(all_equal(peek<int>(data), 21));
    }
  });
}

TEST(OpenclQueues, TheNullStreamIsAQueueToo) {
  on_ranks("opencl", 2, [](int rank) {
    const Buffer data = svm_of(1000, rank + 1);
    all_reduce(data);
    all_reduce_async(data).wait();
    EXPECT_TRUE(all_equal(peek<int>(data), 6));
  });
}

TEST(OpenclQueues, AnotherQueueWaitsForAResultOnlyAfterOrderStream) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue queue;
    const CommandQueue other;
    const Buffer data = svm_of(1000, rank + 4);
    QueueGate gate(queue);
    Work work = all_reduce_async(data, Op::sum, {.stream = queue.get()});
    EXPECT_TRUE(all_equal(other.read<int>(data), rank + 4));
    work.order_stream(other.get());
    std::vector<int> seen(1000);
    other.copy(data, seen);
    EXPECT_TRUE(all_equal(peek<int>(data), rank + 4));
    EXPECT_FALSE(work.done());
    gate.open();
    other.finish();
    EXPECT_TRUE(all_equal(seen, 9));
  });
}

TEST(OpenclQueues, AnAsyncCallOverlapsWithLaterWorkOnItsQueue) {
  const SharedFlag has_overtaken;
  on_ranks("opencl", 2, [&](int rank) {
    const CommandQueue queue;
    const Buffer data = svm_of(1000, rank + 4);
    if (rank == 1) has_overtaken.await();
    Work work = all_reduce_async(data, Op::sum, {.stream = queue.get()});
    queue.finish();
    has_overtaken.set();
    const QueueGate long_kernel(queue);
    work.wait();
    EXPECT_TRUE(all_equal(peek<int>(data), 9));
  });
}

TEST(OpenclQueues, CallsWaitNeitherForTheQueueNorForOtherRanks) {
  const SharedFlag has_enqueued;
  on_ranks("opencl", 2, [&](int rank) {
    const CommandQueue queue;
    const CallOptions options{.stream = queue.get()};
    const Buffer data = svm_of(2, rank + 1.0F);
    const Buffer gathered = svm_of(4, 0.0F);
    const Buffer received = svm_of(2, 0.0F);
    const Buffer shorts = svm_of(3, static_cast<std::int16_t>(1 << rank));
    const std::vector<std::size_t> counts{1, 1};
    if (rank == 1) has_enqueued.await();
    QueueGate gate(queue);
    all_reduce(data, Op::sum, options);
    all_reduce_list({data.slice(0, 1), data.slice(1, 1)}, {Op::avg, 4, 0.5}, options);
    all_reduce(shorts, Op::bit_or, options);
    all_gather(data, gathered, options);
    all_to_all_v(data, received, counts, counts, options);
    send_recv(gathered.slice(0, 2), 1 - rank, received, 1 - rank, options);
    rank == 0 ? recv(data, 1, options) : send(received, 0, options);
    Work work = broadcast_async(data, 0, options);
    work.order_stream(queue.get());
    has_enqueued.set();
    EXPECT_TRUE(all_equal(peek<float>(data), rank + 1));
    gate.open();
    work.wait();
    EXPECT_TRUE(all_equal(peek<float>(received), 6));
    EXPECT_TRUE(all_equal(peek<std::int16_t>(shorts), 3));
  });
}

TEST(OpenclQueues, HostBuffersPassAQueueThatIsHeld) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue queue;
    const Buffer data = svm_of(10, rank + 1);
    QueueGate gate(queue);
    all_reduce(data, Op::sum, {.stream = queue.get()});
    EXPECT_EQ(all_reduce_value(rank + 5), 11);
    gate.open();
    EXPECT_TRUE(all_equal(queue.read<int>(data), 3));
  });
}

TEST(OpenclQueues, CallsRunInOneOrderAcrossGroupsAndQueues) {
  on_ranks("opencl", 2, [](int rank) {
    const Communicator group = *new_group({1, 0});
    const CommandQueue first;
    const CommandQueue second;
    const Buffer data = svm_of(10, 0);
    QueueGate gate(first);
    first.fill(data, rank + 1);
    all_reduce(data, Op::sum, {.stream = first.get()});
    Work work = group.all_reduce_async(data, Op::product, {.stream = second.get()});
    EXPECT_TRUE(all_equal(peek<int>(data), 0));
    EXPECT_FALSE(work.done());
    gate.open();
    work.wait();
    EXPECT_TRUE(all_equal(peek<int>(data), 9));
  });
}

TEST(OpenclQueues, MemoryThatIsDroppedOutlivesTheWorkThatUsesIt) {
  on_ranks("opencl", 2, [](int rank) {
    for (const CommandQueue& queue : {CommandQueue(), CommandQueue::own()}) {
      const Buffer sums = svm_of(1000, 0);
      // So much memory goes back to the system when it is freed.
      std::optional input = allocate_device<int>(10'000'000);
      QueueGate gate(queue);
      queue.fill(input->slice(0, 1000), rank + 1);
      all_reduce(input->slice(0, 1000), sums, Op::sum, {.stream = queue.get()});
      input.reset();
      gate.open();
      EXPECT_TRUE(all_equal(queue.read<int>(sums), 3));
    }
  });
}

TEST(OpenclQueues, TheBackendsThreadSleepsWhileItWaitsForTheQueueOrForAPeer) {
  const auto sleeps = [] {
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      if (read_file(task.path() / "stat").find("(cohort-opencl) S") != std::string::npos)
        return true;
    }
    return false;
  };
  const auto keeps_sleeping = [&] {
    for (int look = 0; look < 10; ++look) {
      if (!sleeps()) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return true;
  };
  on_ranks("opencl", 2, [&](int rank) {
    const CommandQueue queue;
    const Buffer data = svm_of(10, 1);
    QueueGate gate(queue);
    if (rank == 0) gate.open();
    all_reduce(data, Op::sum, {.stream = queue.get()});
    EXPECT_TRUE(comes_true(keeps_sleeping));
    EXPECT_EQ(all_reduce_value(1), 2);
  });
}

TEST(OpenclTransfers, GoRoundARingInOneSendRecv) {
  on_ranks("opencl", 3, [](int rank) {
    const CommandQueue queue;
    const Buffer mine = svm_of(large_count, rank);
    const Buffer theirs = svm_of(large_count, -1);
    send_recv(mine, (rank + 1) % 3, theirs, (rank + 2) % 3, {.stream = queue.get()});
    send_recv(theirs, (rank + 1) % 3, mine, (rank + 2) % 3, {.stream = queue.get()});
    EXPECT_TRUE(all_equal(queue.read<int>(mine), (rank + 1) % 3));
  });
}

TEST(OpenclTransfers, OfABatchAdvanceTogether) {
  on_ranks("opencl", 3, [](int rank) {
    const CommandQueue queue;
    const Buffer mine = svm_of(large_count, 0);
    const std::array theirs{svm_of(large_count, -1), svm_of(large_count, -1)};
    const Buffer sum = svm_of(100, rank + 1);
    CallBatch batch;
    batch.recv(theirs[0], (rank + 1) % 3).recv(theirs[1], (rank + 2) % 3);
    batch.all_reduce(sum);
    batch.send(mine, (rank + 1) % 3).send(mine, (rank + 2) % 3);
    QueueGate gate(queue);
    for (const int base : {10, 20}) {
      queue.fill(mine, base + rank);
      batch.run({.stream = queue.get()});
    }
    gate.open();
    for (const int i : {0, 1})
      EXPECT_TRUE(all_equal(queue.read<int>(theirs.at(i)), 20 + ((rank + i + 1) % 3))) << i;
    EXPECT_TRUE(all_equal(queue.read<int>(sum), 18));
  });
}

TEST(OpenclTransfers, OfABatchMatchPlainOnes) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue queue;
    const CallOptions options{.stream = queue.get()};
    const Buffer mine = svm_of(large_count, rank + 1);
    const Buffer theirs = svm_of(large_count, 0);
    if (rank == 0) {
      CallBatch().recv(theirs, 1).send(mine, 1).run(options);
    } else {
      recv(theirs, 0, options);
      send(mine, 0, options);
    }
    EXPECT_TRUE(all_equal(queue.read<int>(theirs), 2 - rank));
  });
}

TEST(OpenclTransfers, GoFromDeviceToHostBuffersAndBack) {
  on_ranks("opencl", 2, [](int rank) {
    const CommandQueue queue;
    for (const std::size_t count : {0, 3, 2'500'001}) {
      std::vector<int> expected(count);
      std::iota(expected.begin(), expected.end(), 5);
      if (rank == 0) {
        const Buffer data = allocate_svm(count, DataType::int32);
        queue.copy(expected, data);
        send(data, 1, {.stream = queue.get()});
        recv(data, 1, {.stream = queue.get()});
        const std::vector<int> seen = queue.read<int>(data);
        EXPECT_TRUE(std::equal(seen.begin(), seen.end(), expected.rbegin()));
      } else {
        std::vector<int> data(count);
        recv(data, 0);
        EXPECT_TRUE(data == expected);
        std::reverse(data.begin(), data.end());
        send(data, 0);
      }
    }
  });
}

TEST(OpenclTensors, AreTakenAsAddressesButNeverAsMemoryObjects) {
  on_ranks("opencl", 2, [](int rank) {
    const Buffer memory = svm_of(6, rank + 1);
    std::int64_t length = 4;
    DLTensor tensor{memory.data(), {kDLExtDev, 0}, 1, {kDLInt, 32, 1}, &length, nullptr, 8};
    EXPECT_EQ(from_dlpack(tensor).device(), device());
    all_reduce_async(from_dlpack(tensor)).wait();
    EXPECT_THAT(peek<int>(memory), ElementsAre(rank + 1, rank + 1, 3, 3, 3, 3));
    tensor.device.device_type = kDLOpenCL;
    EXPECT_THAT(error_of([&] { return from_dlpack(tensor); }), HasSubstr("device type 4"));
  });
}

}  // namespace
}  // namespace cohort::test
