// Calls that reach NCCL as one group: send_recv, lists and batches. On the stand-in.
#include <deque>

#include "support/on_device.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

template <class Action>
int groups_of(const Action& action) {
  const int before = standin::counters().nccl_groups;
  action();
  return standin::counters().nccl_groups - before;
}

// Two kernels would not do: the one that receives would take each GPU, and never end.
TEST(NcclBatches, ARingOfSendRecvAdvancesWhileOneKernelHoldsEachGpu) {
  for (const int ranks : {2, 3}) {
    on_ranks("nccl", ranks, [&](int rank) {
      standin::set_wait_for_rival(30ms);
      const int before = (rank + ranks - 1) % ranks;
      const OnDevice<int> sent(1'500'000, rank);
      for (int round = 0; round < 2; ++round) {
        const OnDevice<int> received(sent.count());
        send_recv_async(sent, (rank + 1) % ranks, received, before, {.timeout = 10s}).wait();
        EXPECT_TRUE(all_are(received.peek(), before));
      }
    });
  }
}

TEST(NcclBatches, GroupsOfMembersAloneCarryDeviceCallsAndTaggedHostMessages) {
  on_ranks("nccl", 3, [](int rank) {
    for (const int absent : {2, 0}) {
      if (rank == absent) continue;
      const Communicator pair = world().new_group_among({(absent + 1) % 3, (absent + 2) % 3});
      const OnDevice<int> data(1000, rank);
      Work sum = pair.all_reduce_async(data);
      std::array value{rank};
      if (pair.is_main_process()) pair.send_tagged(value, 1, 4);
      if (!pair.is_main_process()) pair.recv_tagged(value, any_source, 4);
      EXPECT_EQ(value[0], (absent + 1) % 3);
      sum.wait();
      EXPECT_TRUE(all_are(data.peek(), 3 - absent));
    }
    const OnDevice<int> data(10, rank);
    all_reduce_async(data).wait();
    EXPECT_TRUE(all_are(data.peek(), 3));
  });
}

TEST(NcclBatches, ListsAndParametersAreOneGroup) {
  on_ranks("nccl", 2, [](int rank) {
    std::deque<OnDevice<float>> tensors;
    std::vector<Buffer> all;
    all.reserve(20);
    all.reserve(20);
    for (std::size_t i = 0; i < 20; ++i) all.push_back(tensors.emplace_back(i, rank + 1.0F));
    EXPECT_EQ(groups_of([&] { all_reduce_list(all, {Op::sum, 2}); }), 1);
    for (const auto& tensor : tensors) EXPECT_TRUE(all_are(tensor.read_by_kernel(nullptr), 6));

    for (const auto& tensor : tensors) tensor.fill_by_kernel(rank + 10.0F, nullptr);
    EXPECT_EQ(groups_of([&] { broadcast_parameters(all, 1); }), 1);
    for (const auto& tensor : tensors) EXPECT_TRUE(all_are(tensor.read_by_kernel(nullptr), 11));
  });
}

TEST(NcclBatches, ParametersMayBeTied) {
  on_ranks("nccl", 2, [](int rank) {
    const OnDevice<int> tied(10, rank);
    const OnDevice<int> other(10, rank);
    broadcast_parameters({tied, rank == 0 ? tied : other}, 1);
    EXPECT_TRUE(all_are(tied.read_by_kernel(nullptr), 1));
  });
}

TEST(NcclBatches, AMixedBatchIsOneGroupAndOnlyEnqueues) {
  on_ranks("nccl", 3, [](int rank) {
    const CallOptions options{.stream = new_stream()};
    const OnDevice<int> sent(100, rank);
    const OnDevice<int> from_left(100);
    const OnDevice<int> from_right(100);
    const OnDevice<int> sum(7, rank + 1);
    const int left = (rank + 2) % 3;
    const int right = (rank + 1) % 3;
    CallBatch batch;
    batch.recv(from_left, left)
        .recv(from_right, right)
        .all_reduce(sum)
        .send(sent, left)
        .send(sent, right);
    all_to_all(OnDevice<int>(3, 0), OnDevice<int>(3));  // It connects all ranks.
    Gate gate(static_cast<cudaStream_t>(options.stream));
    EXPECT_EQ(groups_of([&] { batch.run(options); }), 1);
    Work again = batch.run_async(options);
    EXPECT_TRUE(all_are(sum.peek(), rank + 1));
    gate.open();
    again.wait();
    EXPECT_TRUE(all_are(sum.peek(), 18));
    EXPECT_TRUE(all_are(from_left.peek(), left));
    EXPECT_TRUE(all_are(from_right.peek(), right));
  });
}

TEST(NcclBatches, MatchPlainTransfersAndStageWhatNcclLacks) {
  on_ranks("nccl", 2, [](int rank) {
    const OnDevice<int> sent(100, rank);
    const OnDevice<int> received(100);
    const OnDevice<int> bits(3, 1 << rank);
    if (rank == 0) {
      CallBatch().all_reduce(bits, Op::bit_xor).recv(received, 1).send(sent, 1).run();
    } else {
      recv(received, 0);
      send(sent, 0);
      all_reduce(bits, Op::bit_xor);
    }
    EXPECT_TRUE(all_are(received.read_by_kernel(nullptr), 1 - rank));
    EXPECT_TRUE(all_are(bits.read_by_kernel(nullptr), 3));
  });
}

// Rank 1 answers only once it has the whole message. The first round has to connect the ranks, and
// the others are larger than a staging buffer.
TEST(NcclBatches, SendRecvMatchesARecvAndThenASend) {
  on_ranks("nccl", 2, [](int rank) {
    const CallOptions options{.timeout = 10s};
    for (const std::size_t count : {10, 2'200'000}) {
      const OnDevice<int> sent(count, rank + 1);
      for (const bool is_on_host : {false, true}) {
        const OnDevice<int> received(count, 0);
        std::vector<int> on_host(count);
        if (rank == 0) {
          send_recv(sent, 1, received, 1, options);
          EXPECT_TRUE(all_are(received.read_by_kernel(nullptr), is_on_host ? 1 : 2));
        } else if (is_on_host) {
          recv(on_host, 0, options);
          send(on_host, 0, options);
        } else {
          recv(received, 0, options);
          EXPECT_TRUE(all_are(received.read_by_kernel(nullptr), 1));
          send(sent, 0, options);
        }
      }
    }
  });
}

// Neither the collectives nor the two ranks have been connected yet.
TEST(NcclBatches, AFirstMixedBatchMatchesACollectiveAndThenATransfer) {
  on_ranks("nccl", 2, [](int rank) {
    const CallOptions options{.timeout = 10s};
    const OnDevice<int> sum(4, 1);
    const OnDevice<int> message(4, rank + 5);
    if (rank == 0) {
      CallBatch().send(message, 1).all_reduce(sum).run(options);
    } else {
      all_reduce(sum, Op::sum, options);
      recv(message, 0, options);
    }
    EXPECT_TRUE(all_are(sum.read_by_kernel(nullptr), 2));
    EXPECT_TRUE(all_are(message.peek(), 5));
  });
}

// Any two ranks agree on the order, though no two make the same calls.
TEST(NcclBatches, OverlappingGroupsAndTransfersInOneOrderAreNoConflict) {
  on_ranks("nccl", 3, [](int rank) {
    const std::array pairs{new_group({0, 1}), new_group({2, 1}), new_group({0, 2})};
    const OnDevice<int> data(4, 1);
    const OnDevice<int> message(4, rank);
    for (int round = 0; round < 3; ++round) {
      for (const auto& pair : pairs) {
        if (pair) pair->all_reduce(data, Op::max);
        if (pair) pair->get_rank() == 0 ? pair->send(message, 1) : pair->recv(message, 0);
        if (round == 1) all_reduce(data);
      }
    }
    barrier();
    EXPECT_TRUE(all_are(data.read_by_kernel(nullptr), 27));
    EXPECT_TRUE(all_are(message.peek(), 0));
  });
}

}  // namespace
}  // namespace cohort::test
