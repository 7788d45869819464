// Async calls, and sends and receives beside other calls. Ranks signal each other through shared
// memory, so these tests prove orderings without timing anything.
#include <sys/mman.h>

#include <atomic>
#include <thread>

#include "os/deadline.hpp"
#include "os/threads.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

// A counter that forked ranks share, outside cohort.
class Stage {
 public:
  Stage()
      : value_(new(::mmap(nullptr, sizeof *value_, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0)) std::atomic<int>(0)) {}
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() { ::munmap(value_, sizeof *value_); }

  void reach(int stage) const { *value_ = stage; }

  void await(int stage) const {
    const auto deadline = detail::deadline_in(30s);
    while (*value_ < stage) {
      if (detail::Clock::now() > deadline) {
        throw std::runtime_error("stage " + std::to_string(stage) + " was never reached");
      }
      std::this_thread::sleep_for(200us);
    }
  }

 private:
  std::atomic<int>* value_;
};

constexpr std::size_t large = 1'500'001;

void expect_overlap(int rank, const Stage& stage) {
  std::vector<int> data(large, rank + 1);
  if (rank == 0) {
    // The call returns before the other rank has begun, and ends while this one is elsewhere.
    Work work = all_reduce_async(data);
    EXPECT_FALSE(work.done());
    stage.reach(1);
    stage.await(2);
    work.wait();
    EXPECT_TRUE(work.done());
  } else {
    stage.await(1);
    all_reduce(data);
    stage.reach(2);
  }
  EXPECT_EQ(std::count(data.begin(), data.end(), 3), large);
}

void expect_no_thread_per_call(int rank, const Stage& stage) {
  std::vector<int> data(300, rank);
  std::vector<int> messages(data.size(), rank == 1 ? 7 : 0);
  std::vector<Work> pending;
  const int before = detail::thread_count();
  if (rank == 1) stage.await(3);
  for (std::size_t i = 0; i < data.size(); ++i) {
    pending.push_back(all_reduce_async(Buffer(&data[i], 1)));
    const Buffer message(&messages[i], 1);
    pending.push_back(rank == 0 ? recv_async(message, 1) : send_async(message, 0));
  }
  EXPECT_LE(detail::thread_count(), before + 3);
  if (rank == 0) stage.reach(3);
  pending.clear();  // Each destructor waits.
  EXPECT_THAT(data, Each(1));
  EXPECT_THAT(messages, Each(7));
}

void expect_calls_in_order(int rank) {
  // Each call reads what the one before it wrote.
  std::vector<long> a(5000, rank + 1);
  std::vector<long> b(10000);
  const Work first = all_reduce_async(a);
  const Work second = all_gather_async(a, b);
  const Work third = all_reduce_async(b, Op::product);
  reduce_scatter(b, a);
  EXPECT_TRUE(first.done() && second.done() && third.done());
  EXPECT_THAT(a, Each(18));
}

void expect_arguments_copied(int rank) {
  const std::vector<int> mine(rank + 1, rank);
  std::vector<int> all(3);
  std::vector<std::size_t> counts{1, 2};
  Work work = all_gather_v_async(mine, all, counts);
  counts = {0, 0};
  Work moved = std::move(work);
  moved = Work();  // Assignment waits too.
  EXPECT_THAT(all, ElementsAre(0, 1, 1));
}

class Async : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Async, testing::ValuesIn(transports()), backend_name);

TEST_P(Async, CallsOverlapRunInOrderAndShareTheirThreads) {
  const Stage stage;
  on_ranks(GetParam(), 2, [&](int rank) {
    expect_overlap(rank, stage);
    expect_no_thread_per_call(rank, stage);
    expect_calls_in_order(rank);
    expect_arguments_copied(rank);
  });
}

void expect_pending_receive_blocks_nothing(int rank) {
  std::array late{0};
  Work pending;
  if (rank == 0) pending = recv_async(late, 1);
  EXPECT_EQ(all_reduce_value(rank), 3);
  EXPECT_EQ(world().split(0)->all_reduce_value(1), 3);

  // Rank 0 sends to the rank that it waits for, and receives from another.
  std::array message{rank + 10};
  if (rank == 0) {
    send(message, 1);
    recv(message, 2);
    EXPECT_EQ(message[0], 12);
    EXPECT_FALSE(pending.done());
  }
  if (rank == 1) recv(message, 0);
  if (rank == 2) send(message, 0);
  barrier();
  if (rank == 1) send(message, 0);
  pending.wait();
  EXPECT_EQ(late[0], rank == 0 ? 10 : 0);
}

void expect_messages_keep_order_and_group(int rank) {
  const auto group = new_group({1, 0, 2});
  std::vector<int> big(large, rank == 0 ? 1 : 0);
  std::array small{rank == 0 ? 2 : 0};
  std::array grouped{rank == 0 ? 3 : 0};
  if (rank == 0) {
    const Work first = send_async(big, 1);
    const Work second = send_async(small, 1);
    group->send(grouped, 0);
  } else if (rank == 1) {
    group->recv(grouped, 1);
    const Work first = recv_async(big, 0);
    recv(small, 0);
    EXPECT_TRUE(first.done());
    EXPECT_THAT((std::array{big.back(), small[0], grouped[0]}), ElementsAre(1, 2, 3));
  }
}

void expect_ring_and_plain_calls_to_match(int rank) {
  const std::vector<int> mine(large + rank, rank);
  const int before = (rank + 2) % 3;
  std::vector<int> theirs(large + before, -1);
  if (rank == 0) {
    const Work sending = send_async(mine, 1);
    recv(theirs, before);
  } else {
    send_recv(mine, (rank + 1) % 3, theirs, before);
  }
  EXPECT_EQ(std::count(theirs.begin(), theirs.end(), before), large + before);
}

TEST_P(Async, MessagesKeepTheirOrderAndBlockNothingElse) {
  on_ranks(GetParam(), 3, [](int rank) {
    expect_pending_receive_blocks_nothing(rank);
    expect_messages_keep_order_and_group(rank);
    expect_ring_and_plain_calls_to_match(rank);
  });
}

TEST_P(Async, TransfersAdvanceWhileTheirRankIsElsewhere) {
  const Stage stage;
  on_ranks(GetParam(), 2, [&](int rank) {
    std::vector<int> ours(large, rank);
    std::vector<int> theirs(large, -1);
    // First the calls are waited for at once, so that cohort stops waking its threads for them.
    const auto start = [&](std::size_t count) {
      const std::span<int> out = std::span(ours).first(count);
      return std::pair(send_recv_async(out, 1 - rank, std::span(theirs).first(count), 1 - rank),
                       barrier_async());
    };
    for (int i = 0; i < 50; ++i) start(1).second.wait();
    if (rank == 1) stage.await(1);
    auto [exchange, meeting] = start(large);
    if (rank == 0) stage.reach(1);
    if (rank == 0) stage.await(2);
    exchange.wait();
    meeting.wait();
    stage.reach(2);
    EXPECT_EQ(std::ranges::count(theirs, 1 - rank), large);
  });
}

TEST_P(Async, ThreadsDoNotGrowWithThePeersWhereTransfersArePolled) {
  constexpr int ranks = 5;
  on_ranks(GetParam(), ranks, [&](int rank) {
    const bool is_polled = GetParam() != "gloo";
    EXPECT_EQ(world().support(Operation::send_recv),
              is_polled ? Support::native : Support::derived);
    const std::vector<int> ours(100'000, rank);
    std::vector<std::vector<int>> theirs(ranks, ours);
    const int before = detail::thread_count();
    std::vector<Work> pending;
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer == rank) continue;
      pending.push_back(send_async(ours, peer));
      pending.push_back(recv_async(theirs[peer], peer));
    }
    EXPECT_EQ(detail::thread_count() - before, is_polled ? 1 : 2 * (ranks - 1));
    pending.clear();
    for (int peer = 0; peer < ranks; ++peer) EXPECT_EQ(theirs[peer].back(), peer);
  });
}

TEST_P(Async, AMismatchNamesTheSendersLineAfterOtherMessages) {
  const auto body = [](int rank) {
    std::array data{1, 2};
    for (const auto& [file, line] : {std::pair("a.cpp", 1), {"src/b.cpp", 2}, {"src/b.cpp", 3}}) {
      if (rank == 0) send(data, 1, {.file = file, .line = line});
      if (rank == 1)
        recv(std::span(data).first(line == 3 ? 1 : 2), 0, {.file = "c.cpp", .line = 9});
    }
  };
  EXPECT_THAT(failure_of(GetParam(), 2, body),
              HasSubstr("2 int32 to send at b.cpp:3, rank 1 passed 1 int32 to recv at c.cpp:9"));
}

TEST_P(Async, AMessageOfAnotherSizeIsAMismatch) {
  const auto body = [](int rank) {
    std::vector<float> data(rank == 0 ? 1000 : 999);
    if (rank == 0) send(data, 1);
    if (rank == 1) recv(data, 0);
  };
  EXPECT_THAT(failure_of(GetParam(), 2, body),
              AllOf(HasSubstr("1000 float32"), HasSubstr("999 float32")));
}

}  // namespace
}  // namespace cohort::test
