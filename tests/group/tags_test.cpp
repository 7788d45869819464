// Messages with tags, and receives from any source.
#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class Tags : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Tags, testing::ValuesIn(transports()), backend_name);

// The sizes are empty, inside an envelope, just beyond one, and more than any backend buffers.
std::vector<int> message_of(int sender, int tag, int number) {
  constexpr std::array<std::size_t, 5> sizes{0, 9, 10, 700, 400'000};
  std::vector<int> message(sizes.at(tag % sizes.size()));
  std::iota(message.begin(), message.end(), (sender * 1'000'000) + (tag * 1000) + number);
  return message;
}

void receive_in_reverse(int rank) {
  for (int step = 0; step < 5; ++step) {
    if (rank == 0) {
      world().send_tagged(message_of(0, step, 0), 1, step);
    } else {
      std::vector<int> got(message_of(0, 4 - step, 0).size());
      EXPECT_EQ(world().recv_tagged(got, 0, 4 - step), 0);
      EXPECT_EQ(got, message_of(0, 4 - step, 0));
    }
  }
}

TEST_P(Tags, MatchInAnyOrderWithAndWithoutChecks) {
  on_ranks(GetParam(), 2, receive_in_reverse);
  on_ranks(GetParam(), 2, receive_in_reverse, {.settings = {{"checks", "off"}}});
}

// Each rank sends two messages of each tag to each other rank, in a random order. It receives
// them in another, those with odd tags from any source.
void exchange_shuffled(const Communicator& comm, unsigned seed) {
  struct Transfer {
    int peer, tag;
    std::vector<int> data{};
    int sender = -1;
    Work work{};
  };
  const int rank = comm.get_rank();
  std::mt19937 random(seed + rank);
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;
  for (std::vector<Transfer>* list : {&sends, &receives}) {
    for (int peer = 0; peer < comm.get_world_size(); ++peer) {
      for (int twice = 0; twice < 12 && peer != rank; ++twice) list->push_back({peer, twice / 2});
    }
    std::shuffle(list->begin(), list->end(), random);
  }
  std::map<std::pair<int, int>, int> sent;
  for (std::size_t i = 0; i < sends.size(); ++i) {
    Transfer& send = sends[i];
    send.data = message_of(rank, send.tag, sent[{send.peer, send.tag}]++);
    send.work = comm.send_tagged_async(send.data, send.peer, send.tag);
    Transfer& recv = receives[i];
    recv.data.resize(message_of(0, recv.tag, 0).size());
    recv.work = comm.recv_tagged_async(recv.data, recv.tag % 2 == 1 ? any_source : recv.peer,
                                       recv.tag, &recv.sender);
  }
  std::map<std::pair<int, int>, int> received;
  for (Transfer& recv : receives) {
    recv.work.wait();
    EXPECT_EQ(recv.data, message_of(recv.sender, recv.tag, received[{recv.sender, recv.tag}]++));
  }
  EXPECT_EQ(received, sent);
}

TEST_P(Tags, RandomTrafficArrivesInOrderForEachSenderAndTag) {
  on_ranks(GetParam(), 3, [](int /*rank*/) {
    const Communicator reversed = new_group({2, 1, 0}).value();
    for (unsigned seed = 0; seed < 40; seed += 10) {
      exchange_shuffled(world(), seed);
      exchange_shuffled(reversed, seed);
      barrier();
    }
  });
}

TEST_P(Tags, AnySourceFindsWhatWasSentLongBeforeAndLeavesNothingPending) {
  on_ranks(GetParam(), 3, [](int rank) {
    std::array value{rank};
    Work early = rank == 2 ? world().send_tagged_async(value, 0, 7) : Work();
    barrier();
    if (rank == 0) {
      EXPECT_EQ(world().recv_tagged(value, any_source, 7), 2);
      EXPECT_EQ(value[0], 2);
      // Rank 1 never sent with a tag, so its next message is for a plain receive.
      recv(value, 1);
      EXPECT_EQ(value[0], 1);
    }
    if (rank == 1) send(value, 0);
  });
}

TEST(TagTimeouts, DoNotRunWhileTheRankDoesOtherWork) {
  on_ranks("shm", 2, [](int rank) {
    std::array<int, 2> got{};
    const CallOptions brief{.timeout = 1s};
    const Work named = world().recv_tagged_async({got.data(), 1}, 1 - rank, 1, nullptr, brief);
    const Work any = world().recv_tagged_async({&got[1], 1}, any_source, 2, nullptr, brief);
    std::this_thread::sleep_for(1300ms);
    barrier();
    for (const int tag : {2, 1}) world().send_tagged(std::array{tag}, 1 - rank, tag);
    while (!named.done() || !any.done()) std::this_thread::yield();
    EXPECT_THAT(got, ElementsAre(1, 2));
  });
}

TEST(TagMistakes, AreRefusedAndTheJobGoesOn) {
  on_ranks("shm", 2, [](int rank) {
    std::array value{rank};
    const Communicator comm = world();
    EXPECT_THAT(error_of([&] { comm.send_tagged(value, 1 - rank, -2); }), HasSubstr("tag is -2"));
    EXPECT_THAT(error_of([&] { comm.send_tagged(value, any_source, 0); }), HasSubstr("rank -1"));
    EXPECT_THAT(error_of([&] { comm.recv_tagged(value, rank, 0); }), HasSubstr("itself"));
    EXPECT_THAT(
        error_of([&] { comm.recv_tagged({value.data(), 1, Device::cuda(0)}, 1 - rank, 0); }),
        HasSubstr("host memory"));
    EXPECT_THAT(error_of([&] { recv(value, any_source); }), HasSubstr("rank -1"));
    EXPECT_EQ(all_reduce_value(1), 2);
  });
}

TEST(TagMistakes, AnotherCountNamesBothLinesWhetherTheMessageWaitedOrNot) {
  for (const bool waited : {false, true}) {
    const auto body = [&](int rank) {
      std::vector<int> data(3 + rank);
      std::array flag{0};
      if (rank == 0) world().send_tagged(data, 1, 5);
      if (rank == 0) world().send_tagged(flag, 1, 6);
      if (rank == 1 && waited) world().recv_tagged(flag, 0, 6);
      if (rank == 1) world().recv_tagged(data, 0, 5);
      barrier();
    };
    EXPECT_THAT(failure_of("shm", 2, body),
                ContainsRegex("tag 5 differs.*rank 0 passed 3 int32 to send at tags_test.cpp:.*"
                              "rank 1 passed 4 int32 to recv at tags_test.cpp:"));
  }
}

TEST(TagMistakes, APlainAndATaggedEndDoNotMatch) {
  for (const bool sender_tags : {false, true}) {
    const auto body = [&](int rank) {
      std::array value{0};
      if (rank == 0) sender_tags ? world().send_tagged(value, 1, 0) : send(value, 1);
      if (rank == 1) sender_tags ? recv(value, 0) : void(world().recv_tagged(value, 0, 0));
      barrier();
    };
    EXPECT_THAT(
        failure_of("shm", 2, body),
        HasSubstr(sender_tags ? "rank 0 sent it with a tag" : "rank 0 sent it without a tag"));
  }
}

TEST(TagMistakes, AMessageThatWasSetAsideAndNeverReceivedFailsTheJob) {
  const auto body = [](int rank) {
    std::array value{0};
    if (rank == 0) world().send_tagged(value, 1, 1);
    rank == 0 ? world().send_tagged(value, 1, 2) : void(world().recv_tagged(value, 0, 2));
  };
  EXPECT_THAT(failure_of("shm", 2, body), HasSubstr("rank 1 left without receiving"));
}

TEST(TagMistakes, WrongTagsAreADeadlock) {
  const auto body = [](int rank) {
    std::array value{0};
    if (rank == 0) world().send_tagged(value, 1, 1);
    if (rank != 0) world().recv_tagged(value, rank == 1 ? 0 : any_source, 10 + rank);
    barrier();
  };
  EXPECT_THAT(failure_of("shm", 3, body),
              AllOf(HasSubstr("deadlock"), ContainsRegex("from rank 0 at .* for the tag 11"),
                    ContainsRegex("from any source at tags_test.cpp:[0-9]+ for the tag 12")));
}

TEST(TagMistakes, AReceiveFromAnySourceEndsAtItsTimeoutAndAtADeath) {
  for (const bool dies : {false, true}) {
    const auto body = [&](int rank) {
      std::array value{0};
      if (rank == 0) world().recv_tagged(value, any_source, 0, {.timeout = dies ? 60s : 300ms});
      std::this_thread::sleep_for(dies ? 100ms : 3s);
      if (dies) ::_exit(3);
    };
    EXPECT_THAT(failure_of("shm", 2, body),
                ContainsRegex(dies ? "rank 1 (exited|died)" : "any source.*timed out.*for rank 1"));
  }
}

}  // namespace
}  // namespace cohort::test
