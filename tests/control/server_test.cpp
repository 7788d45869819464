// Real servers and clients over loopback, in jobs whose server is not on rank 0.
#include "control/server.hpp"

#include <gmock/gmock.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>

#include "control/greeting.hpp"
#include "control/store_client.hpp"
#include "health/watchdog.hpp"
#include "os/frames.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// One rank's end of the control plane. It records whether it was chosen to print the failure.
struct LoopbackRank final : Client::Observer {
  void tick() override {}
  void polled(std::uint64_t poll) override { client.send(Status{.poll = poll}); }
  void failed(const Failure& /*failure*/, bool must_print) override { prints = must_print; }

  std::atomic<bool> prints = false;
  FailureLatch failure;
  Client client{failure};
  StoreClient store{client};
};

// One generation of a job. Any of its ranks may be started in this process.
struct LoopbackJob {
  LoopbackJob(std::vector<std::string> names, int server_rank, std::uint64_t generation = 0)
      : hostnames(std::move(names)),
        admission{static_cast<int>(hostnames.size()), server_rank, generation},
        ranks(hostnames.size()) {}

  [[nodiscard]] Hello hello_of(int rank) const {
    return {.generation = admission.generation,
            .rank = rank,
            .world_size = admission.world_size,
            .hostname = hostnames[rank]};
  }

  [[nodiscard]] Fd connect() const {
    std::string reason;
    return try_connect(endpoint, deadline_in(30s), reason);
  }

  // Returns nothing if the rank is admitted, and the reason if it should try again.
  static std::string introduce(const Fd& connection, const Hello& hello) {
    std::string reason;
    const auto await_input = [&] {
      return wait_for(connection.get(), POLLIN, deadline_in(30s)) != 0;
    };
    return greet_server(connection, {.hello = hello}, "loopback", await_input, reason) ? ""
                                                                                       : reason;
  }

  void start(int rank) {
    const bool serves = rank == admission.server_rank;
    if (serves) server.emplace(std::move(listener), admission, [](const Failure&) {});
    Fd connection = serves ? server->take_own_connection() : connect();
    if (serves) {
      greet_own_server(connection, hello_of(rank));
    } else {
      EXPECT_EQ(introduce(connection, hello_of(rank)), "");
    }
    ranks[rank].client.start(std::move(connection), rank, admission.server_rank,
                             admission.node_timeout, Log(), ranks[rank]);
  }

  void start_all() {
    start(admission.server_rank);
    for (int rank = 0; rank < admission.world_size; ++rank) {
      if (rank != admission.server_rank) start(rank);
    }
  }

  // Starts the server rank in a child process, which dies without a word when the returned socket
  // is closed. That is the job's first call.
  Fd start_server_in_child() {
    auto [ours, theirs] = socket_pair();
    child = ::fork();
    if (child == 0) {
      ours.reset();
      start(admission.server_rank);
      receive_frame(theirs.get(), 0, deadline_in(120s));
      ::_exit(0);
    }
    listener.reset();
    return std::move(ours);
  }

  ~LoopbackJob() {
    if (child > 0) ::waitpid(child, nullptr, 0);
  }

  std::vector<std::string> hostnames;
  Admission admission;
  Fd listener = listen_on({"127.0.0.1", 0});
  Endpoint endpoint = local_endpoint(listener.get());
  pid_t child = -1;
  std::optional<Server> server;
  std::deque<LoopbackRank> ranks;
};

TEST(ServerRank, ServesTheMembershipAndTheStore) {
  LoopbackJob job({"a", "b", "b"}, 2);
  job.start_all();
  for (LoopbackRank& rank : job.ranks) {
    const auto membership = rank.client.await_membership();
    EXPECT_EQ(membership->server_rank, 2);
    EXPECT_THAT(membership->nodes, ElementsAre(0, 1, 1));
    EXPECT_THAT(membership->hostnames, ElementsAre("a", "b"));
    EXPECT_EQ(membership->server_address, "127.0.0.1");
  }
  // More than a socket holds, so both ends have to wait for room.
  const std::string value(COHORT_STORE_VALUE_LIMIT, 'v');
  job.ranks[0].store.set("key", value);
  EXPECT_TRUE(job.ranks[1].store.get("key") == value);
  EXPECT_TRUE(job.ranks[2].store.get("key") == value);
}

TEST(ServerRank, ReportsTheDeathOfRankZeroLikeAnyOther) {
  LoopbackJob job({"a", "b", "c"}, 1);
  job.start_all();
  job.ranks[0].client.stop();
  for (const int rank : {1, 2}) {
    const Failure& failure = job.ranks[rank].client.await_failure();
    EXPECT_EQ(failure.rank, 0);
    EXPECT_EQ(failure.message, "rank 0 died or lost its connection [host a]");
    EXPECT_FALSE(job.ranks[rank].prints);
  }
}

TEST(ServerRank, IsNamedWhenRanksDisagreeWithIt) {
  LoopbackJob job({"a", "b"}, 1);
  job.start(1);
  Hello hello = job.hello_of(0);
  hello.world_size = 5;
  EXPECT_THAT([&] { job.introduce(job.connect(), hello); },
              ThrowsMessage<MismatchError>(HasSubstr("rank 1 has 2 and rank 0 has 5")));
}

TEST(ServerRank, IsNamedWhenItHasLeft) {
  LoopbackJob job({"a", "b"}, 1);
  job.start_all();
  job.server.reset();
  EXPECT_THAT([&] { (void)job.ranks[0].store.get("key"); },
              ThrowsMessage<Error>(HasSubstr("rank 1 has left its scope")));
  EXPECT_FALSE(job.ranks[0].failure.is_set());
}

TEST(ServerRank, IsBlamedByTheWatchdogForACallThatItHasLeftBehind) {
  LoopbackJob job({"a", "b"}, 1);
  job.start(1);
  const Settings settings;
  Client& client = job.ranks[0].client;
  Watchdog watchdog(client, settings);
  Fd connection = job.connect();
  ASSERT_EQ(job.introduce(connection, job.hello_of(0)), "");
  watchdog.start(std::move(connection), 0, 1);
  const StartupWatch watch(watchdog, 120s);
  job.server.reset();
  const Failure failure = client.await_failure();
  client.stop();
  EXPECT_EQ(failure.rank, 1);
  EXPECT_EQ(failure.message, "rank 1 left its scope early, so start-up can never finish");
}

TEST(Generations, OnlyTheServersOwnIsAdmitted) {
  LoopbackJob job({"a", "b"}, 1, 4);
  job.start(1);
  Hello hello = job.hello_of(0);
  hello.generation = 3;
  EXPECT_THAT([&] { job.introduce(job.connect(), hello); },
              ThrowsMessage<Error>(HasSubstr("in generation 4 and this rank in generation 3")));
  hello.generation = 5;
  EXPECT_THAT(job.introduce(job.connect(), hello), HasSubstr("this rank in generation 5"));
  job.start(0);
  EXPECT_EQ(job.ranks[0].client.await_membership()->generation, 4U);
}

TEST(Generations, TheSurvivorsOfAServerFormTheNextWhileTheFirstStaysAsItWas) {
  LoopbackJob first({"a", "a", "b", "c"}, 2);
  Fd server_life = first.start_server_in_child();
  const std::vector survivors{0, 1, 3};
  for (const int rank : survivors) first.start(rank);
  const auto old = first.ranks[3].client.await_membership();
  const std::string old_bytes = encode_message(Welcome{*old});

  server_life.reset();
  std::vector<std::string> hostnames;
  for (const int rank : survivors) {
    const Failure& failure = first.ranks[rank].client.await_failure();
    EXPECT_EQ(failure.rank, 2);
    EXPECT_EQ(failure.message, "rank 2 died or lost its connection");
    EXPECT_EQ(first.ranks[rank].prints, rank == 0);
    hostnames.push_back(old->hostnames[old->nodes[rank]]);
  }

  LoopbackJob second(hostnames, 1, old->generation + 1);
  second.start_all();
  const auto next = second.ranks[2].client.await_membership();
  EXPECT_EQ(next->generation, 1U);
  EXPECT_EQ(next->server_rank, 1);
  EXPECT_THAT(next->nodes, ElementsAre(0, 0, 1));
  EXPECT_THAT(next->hostnames, ElementsAre("a", "c"));
  second.ranks[2].store.set("state", "carried over");
  EXPECT_EQ(second.ranks[0].store.get("state"), "carried over");

  EXPECT_EQ(first.ranks[3].client.await_membership(), old);
  EXPECT_EQ(encode_message(Welcome{*old}), old_bytes);
  EXPECT_THAT(old->nodes, ElementsAre(0, 0, 1, 2));
}

}  // namespace
}  // namespace cohort::detail
