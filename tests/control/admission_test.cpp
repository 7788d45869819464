// Whom the server of a real job admits, and what it tells the others.
#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <deque>
#include <thread>

#include "control/handshake.hpp"
#include "os/frames.hpp"
#include "os/records.hpp"
#include "os/socket.hpp"
#include "os/text.hpp"
#include "support/launching.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

bool is_closed_by_peer(const detail::Fd& fd) {
  char byte = 0;
  return detail::wait_for(fd.get(), POLLIN, detail::deadline_in(30s)) &&
         ::recv(fd.get(), &byte, 1, 0) <= 0;
}

TEST(Join, ATokenKeepsAnotherJobsRankOutOfAnEmptyPlace) {
  ProbeJob job(2);
  job.start(0, {{"COHORT_TOKEN", "ours"}});
  for (const char* token : {"theirs", ""}) {
    ProbeJob other(2, {"shm"}, job.port());
    other.start(1, {{"COHORT_TOKEN", token}});
    const Ended refused = other.wait();
    expect_refusal(refused, {"COHORT_TOKEN"});
    EXPECT_THAT(refused.output, Not(HasSubstr("ours")));
  }
  job.start(1, {{"COHORT_TOKEN", "ours"}});
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(Join, WhatARankSendsToAListenerDoesNotHoldTheToken) {
  const detail::Fd listener = detail::listen_on({"127.0.0.1", 0});
  const std::string token = "a-token-that-is-easy-to-find";
  ProbeJob job(2, {"shm"}, detail::local_endpoint(listener.get()).port);
  job.start(1, {{"COHORT_TOKEN", token}});
  const detail::Fd connection = detail::accept_from(listener.get(), detail::deadline_in(30s));
  std::string heard;
  for (const detail::HandshakeMessage& answer :
       {detail::HandshakeMessage(detail::Challenge{"1"}), {detail::Proof{std::string(32, 'x')}}}) {
    heard += detail::receive_frame(connection.get(), 1000, detail::deadline_in(30s)).value();
    detail::send_frame(connection.get(), detail::encode_record(answer), detail::deadline_in(30s));
  }
  EXPECT_THAT(heard, Not(HasSubstr("easy-to-find")));
  // The listener could not prove the token, so the rank tells it nothing more.
  expect_refusal(job.wait(), {"COHORT_TOKEN"});
}

TEST(Join, TwoProcessesWithOneRankAreAnErrorOnAll) {
  ProbeJob job(3);
  for (const int rank : {0, 1, 1}) job.start(rank);
  const Ended ended = job.wait();
  expect_refusal(ended, {});
  EXPECT_EQ(occurrences(ended.output, "probe failed: cohort: two processes claim to be rank 1"), 3)
      << ended.output;
}

TEST(Join, RanksThatDisagreeOnTheSizeAreNamed) {
  ProbeJob job(2);
  job.start(0);
  job.start(1, {{"WORLD_SIZE", "3"}});
  const Ended ended = job.wait();
  expect_refusal(ended, {"rank 0 has 2 and rank 1 has 3"});
  EXPECT_EQ(occurrences(ended.output, "probe failed"), 2) << ended.output;
}

TEST(Stalls, RanksThatDisagreeOnChecksAreToldAtStartUp) {
  const int port = free_port();
  Process first(fault_job("shm", "none", 0), rank_variables(0, 2, port));
  Process second(fault_job("shm", "none", 0),
                 rank_variables(1, 2, port, {{"COHORT_CHECKS", "off"}}));
  for (Process* process : {&first, &second}) {
    const std::string output = process->wait().output;
    EXPECT_THAT(output, HasSubstr("main caught MismatchError"));
    EXPECT_THAT(output, ContainsRegex("rank 0 has .*checks=on.* rank 1 has .*checks=off"));
  }
}

TEST(Join, UnauthenticatedConnectionsAreDroppedAndTheJobGoesOn) {
  ProbeJob job(2);
  job.start(0);
  const detail::Fd silent = job.connect();
  for (const std::string& bytes :
       {std::string("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"), std::string("\xff\xff\xff\x7f"),
        detail::make_frame("\x63 no message"),
        detail::make_frame(detail::encode_message(detail::Set{"key", "before any hello"}))}) {
    const detail::Fd connection = job.connect();
    ASSERT_TRUE(detail::send_all(connection.get(), bytes, detail::deadline_in(30s)));
    EXPECT_TRUE(is_closed_by_peer(connection)) << detail::quote(bytes);
  }
  // Only so many may wait without a hello, which bounds the memory that they hold.
  std::vector<detail::Fd> many(300);
  for (detail::Fd& fd : many) fd = job.connect();
  EXPECT_TRUE(is_closed_by_peer(silent));
  job.start(1);
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(Join, AnotherProtocolVersionIsRefusedByName) {
  ProbeJob job(2);
  job.start(0);
  const detail::Fd other = job.connect();
  const detail::Knock knock{.version = detail::protocol_version + 1};
  ASSERT_TRUE(detail::send_frame(other.get(),
                                 detail::encode_record(detail::HandshakeMessage(knock)),
                                 detail::deadline_in(30s)));
  const auto answer =
      detail::receive_frame(other.get(), detail::frame_limit, detail::deadline_in(30s));
  EXPECT_THAT(std::get<detail::Refusal>(detail::decode_message(answer.value()).value()).reason,
              HasSubstr(fmt::format("speaks version {}", knock.version)));
  job.start(1);
  expect_job(job.wait(), "shm", {0, 0});
}

TEST(UnauthenticatedConnections, CannotUseUpRankZerosDescriptors) {
  const int port = free_port();
  const std::string backend = has_backend("gloo") ? "gloo" : "shm";
  const auto start = [&](int rank) {
    return Process({"bash", "-c", R"(ulimit -n 128; exec "$@")", "-", program("fault_job"), backend,
                    "splits", "0"},
                   rank_variables(rank, 2, port));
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
  comes_true([&] { return connections >= 300; });
  ASSERT_GE(connections, 300) << first.output();
  Process second = start(1);
  for (Process* rank : {&first, &second}) {
    const Ended ended = rank->wait();
    EXPECT_EQ(ended.status, 0) << ended.output;
  }
}

}  // namespace
}  // namespace cohort::test
