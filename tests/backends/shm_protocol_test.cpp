// The shm backend at the sizes and rank counts at which it changes its way of moving data.
#include <numeric>
#include <random>
#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// Elements that differ by rank, position and call.
std::vector<int> numbered(std::size_t count, int rank, int call) {
  std::vector<int> data(count);
  std::iota(data.begin(), data.end(), (rank * 1000) + call);
  return data;
}

void expect_collectives(int rank, int ranks, std::size_t count, int call) {
  SCOPED_TRACE(std::to_string(count) + " elements");
  std::vector<int> sums = numbered(count, rank, call);
  all_reduce(sums);
  const int first_sum = (500 * ranks * (ranks - 1)) + (ranks * call);
  bool is_right = true;
  for (std::size_t i = 0; i < count; ++i) is_right &= sums[i] == first_sum + (ranks * int(i));

  const int root = call % ranks;
  std::vector<int> copy = numbered(count, rank, call);
  broadcast(copy, root);
  is_right &= copy == numbered(count, root, call);

  const std::size_t block = (count + ranks - 1) / ranks;
  std::vector<int> all(block * ranks);
  all_gather(numbered(block, rank, call), all);
  std::vector<int> swapped(all.size());
  all_to_all(numbered(all.size(), rank, call), swapped);
  for (std::size_t i = 0; i < all.size(); ++i) {
    const auto source = static_cast<int>(i / block);
    is_right &= all[i] == (source * 1000) + call + int(i % block);
    is_right &= swapped[i] == (source * 1000) + call + int((rank * block) + (i % block));
  }

  std::vector<int> part(block);
  reduce_scatter(numbered(all.size(), rank, call), part);
  for (std::size_t i = 0; i < block; ++i)
    is_right &= part[i] == first_sum + (ranks * int((rank * block) + i));
  EXPECT_TRUE(is_right);
}

TEST(ShmCollectives, TwoRanksHandTheirSlotsBackAndForth) {
  on_ranks("shm", 2, [](int rank) {
    std::mt19937 random(16);
    Allocation<int> shared = allocate<int>(3000);
    std::vector<int> plain(shared.size());
    for (int call = 0; call < 60; ++call) {
      const std::size_t edge = std::array{8, 120, 240, 2048, 65'536, 140'000}[call % 6];
      expect_collectives(rank, 2, edge - 2 + (random() % 5), call);
      // Only one rank's buffer is shared, so a step is repeated.
      const std::span<int> mixed = rank == call % 2 ? std::span(shared.data(), 3000) : plain;
      std::ranges::fill(mixed, rank + call);
      call % 4 < 2 ? all_reduce(mixed) : broadcast(mixed, 1);
      ASSERT_THAT(mixed.back(), call % 4 < 2 ? 1 + (2 * call) : 1 + call);
    }
  });
}

// Nine ranks are the fewest that form a tree, and 66 form one of three levels.
TEST(ShmCollectives, ManyRanksFormATree) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  const std::array rank_counts{10};
#else
  const std::array rank_counts{9, 66};
#endif
  for (const int ranks : rank_counts) {
    on_ranks("shm", ranks, [&](int rank) {
      int call = 0;
      for (const std::size_t count : {1, 64, 65, 130, 2100, 40'000})
        expect_collectives(rank, ranks, count, call += 5);
      EXPECT_EQ(all_reduce_value(rank * 2.0, Op::avg), ranks - 1);
      Allocation<int> shared = allocate<int>(9000);
      std::ranges::fill(shared, rank);
      all_reduce(shared, Op::max);
      EXPECT_EQ(std::ranges::count(shared, ranks - 1), 9000);
    });
  }
}

TEST(ShmCollectives, EveryRankOfATreeLearnsOfAMismatchInALeaf) {
  const auto body = [](int rank) {
    std::array data{1, 1};
    error_of<MismatchError>([&] { all_reduce(std::span(data).first(rank == 9 ? 2 : 1)); });
    EXPECT_THAT(data, Each(1));
  };
  on_ranks("shm", 10, body);
}

// In bytes, around the limits of an envelope, of cells, of a piece and of the rings.
std::vector<std::size_t> message_sizes() {
  std::vector<std::size_t> sizes;
  for (const std::size_t edge : {1, 40, 56, 112, 168, 32'768, 49'152, 600'000})
    sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
  return sizes;
}

std::string message(std::size_t bytes, int rank) {
  std::string text(bytes, ' ');
  for (std::size_t i = 0; i < bytes; i += 1 + (bytes / 1000)) text[i] = char(rank + bytes + i);
  return text;
}

TEST(ShmMessages, ArriveWholeOneWayAndBothWays) {
  on_ranks("shm", 2, [](int rank) {
    const int peer = 1 - rank;
    for (const std::size_t bytes : message_sizes()) {
      const std::string ours = message(bytes, rank);
      for (int round = 0; round < 5; ++round) {
        std::string theirs(bytes, '?');
        if (round == 4) {
          send_recv(ours, peer, theirs, peer);
        } else if (rank == round / 3) {
          send(ours, peer);
          continue;
        } else {
          recv(theirs, peer);
        }
        ASSERT_TRUE(theirs == message(bytes, peer)) << bytes << " bytes, round " << round;
      }
    }
  });
}

TEST(ShmMessages, OneThreadSendsWhileAnotherReceives) {
  on_ranks("shm", 2, [](int rank) {
    const std::jthread sender([&] {
      for (const std::size_t bytes : message_sizes()) send(message(bytes, rank), 1 - rank);
    });
    for (const std::size_t bytes : message_sizes()) {
      std::string theirs(bytes, '?');
      recv(theirs, 1 - rank);
      EXPECT_TRUE(theirs == message(bytes, 1 - rank)) << bytes << " bytes";
    }
  });
}

TEST(ShmMessages, ThousandsOfSmallOnesFitBeforeTheFirstIsReceived) {
  on_ranks("shm", 2, [](int rank) {
    for (int lap = 0; lap < 3; ++lap) {
      for (int i = 0; i < 3500; ++i) send(std::array{rank, i}, 1 - rank);
      for (int i = 0; i < 3500; ++i) {
        std::array<int, 2> received{};
        recv(received, 1 - rank);
        ASSERT_TRUE(received == (std::array{1 - rank, i}));
      }
      barrier();
      // The first of these lie in cells, and the later ones in the ring.
      for (int i = 0; i < 2100; ++i) send(message(100, rank + i), 1 - rank);
      for (int i = 0; i < 2100; ++i) {
        std::string received(100, '?');
        recv(received, 1 - rank);
        ASSERT_TRUE(received == message(100, 1 - rank + i));
      }
      barrier();
    }
  });
}

TEST(ShmMessages, OfAnotherSizeFailEvenWithoutChecks) {
  const auto body = [](int rank) {
    std::vector<float> data(1000 - rank);
    rank == 0 ? send(data, 1) : recv(data, 0);
    barrier();
  };
  EXPECT_THAT(failure_of("shm", 2, body, {.settings = {{"checks", "off"}}}),
              HasSubstr("a message has 4000 bytes, but 3996 were expected"));
}

}  // namespace
}  // namespace cohort::test
