// Nodes that cannot be reached, in network namespaces, and strangers at the control plane's port.
#include <poll.h>
#include <sys/socket.h>

#include <csignal>
#include <deque>
#include <thread>

#include "os/keepalive.hpp"
#include "os/socket.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class CutLink : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
    SKIP_UNLESS(has_backend("gloo"), "Gloo");
  }

  // The ranks reduce until they get SIGTERM, which comes after the event.
  static Ended run(const std::string& event, int seconds, const std::string& backend,
                   const std::string& node_timeout) {
    return run_command({source_dir() / "tests/support/lose-node", event, std::to_string(seconds),
                        program("fault_job"), backend, "preempt", "0"},
                       {{"COHORT_NODE_TIMEOUT", node_timeout}}, 120s);
  }

  static void expect_lost(const Ended& ended) {
    SCOPED_TRACE(ended.output);
    EXPECT_EQ(ended.status, 1);
    for (const int rank : {0, 1, 2, 3}) {
      const std::string lost = rank < 2 ? "2 at [0-9]+: cohort: rank 2 and rank 3"
                                        : "0 at [0-9]+: cohort: rank 0 and rank 1";
      EXPECT_THAT(
          ended.output,
          testing::ContainsRegex("worker " + std::to_string(rank) + " caught PeerError blaming " +
                                 lost + " have been unreachable for [^\n]*node_timeout"));
    }
    EXPECT_EQ(occurrences('\n' + ended.output, "\ncohort: rank "), 2);
  }

  static void expect_survived(const Ended& ended) {
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "stopped at step"), 4) << ended.output;
  }
};

TEST_F(CutLink, BothSidesNameTheRanksOfTheOther) { expect_lost(run("cut1", 40, "gloo", "3")); }

TEST_F(CutLink, SoDoTheyIfRankZerosLinkIsDown) { expect_lost(run("cut0", 40, "shm+gloo", "3")); }

TEST_F(CutLink, FiveSecondsAreSurvived) { expect_survived(run("cut1", 5, "gloo", "60")); }

TEST_F(CutLink, AStoppedRankIsReachable) { expect_survived(run("stop", 5, "gloo", "2")); }

TEST(Keepalive, APeerThatDoesNotReadIsReachable) {
  const auto deadline = detail::deadline_in(30s);
  const detail::Fd listener = detail::listen_on({"127.0.0.1", 0});
  std::string reason;
  const detail::Fd writer = try_connect(detail::local_endpoint(listener.get()), deadline, reason);
  const detail::Fd reader = detail::accept_from(listener.get(), deadline);
  detail::Keepalive watched(writer.get(), 2s);
  const detail::Keepalive probing(reader.get(), 2s);

  const std::string bytes(1 << 16, 'x');
  for (const auto end = detail::deadline_in(5s); detail::Clock::now() < end;) {
    while (::send(writer.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL) > 0) {
    }
    ASSERT_EQ(errno, EAGAIN);
    watched.look();
    ASSERT_LT(watched.silence(), 2s);
    std::this_thread::sleep_for(100ms);
  }
}

TEST(Keepalive, TooShortANodeTimeoutIsRefused) {
  EXPECT_THAT(error_of([] { Parallel("shm", {.settings = {{"node_timeout", "500ms"}}}); }),
              HasSubstr("node_timeout is 0.5 s, but must be at least 2 s"));
}

TEST(Strangers, CannotUseUpRankZerosDescriptors) {
  const int port = free_port();
  const std::string backend = has_backend("gloo") ? "gloo" : "shm";
  const auto start = [&](int rank) {
    return Process({"bash", "-c", R"(ulimit -n 128; exec "$@")", "-", program("fault_job"), backend,
                    "splits", "0"},
                   {{"WORLD_SIZE", "2"},
                    {"RANK", std::to_string(rank)},
                    {"MASTER_ADDR", "127.0.0.1"},
                    {"MASTER_PORT", std::to_string(port)}});
  };
  std::atomic<int> connections = 0;
  Process first = start(0);
  const std::jthread flood([&](const std::stop_token& stop) {
    std::deque<detail::Fd> silent;
    for (int attempt = 0; attempt < 20'000 && !stop.stop_requested(); ++attempt) {
      std::string reason;
      if (auto fd = detail::try_connect({"127.0.0.1", port}, detail::deadline_in(1s), reason)) {
        silent.push_back(std::move(fd));
        ++connections;
      }
      if (silent.size() > 400) silent.pop_front();
      std::this_thread::sleep_for(500us);
    }
  });
  for (const auto end = detail::deadline_in(30s);
       connections < 300 && detail::Clock::now() < end;) {
    std::this_thread::sleep_for(10ms);
  }
  ASSERT_GE(connections, 300) << first.output();
  Process second = start(1);
  for (Process* rank : {&first, &second}) {
    const Ended ended = rank->wait();
    EXPECT_EQ(ended.status, 0) << ended.output;
  }
}

}  // namespace
}  // namespace cohort::test
