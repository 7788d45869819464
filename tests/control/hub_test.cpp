// The server's decisions, in orders of events that real processes would produce only by chance.
#include "control/hub.hpp"

#include <gmock/gmock.h>

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class HubTest : public testing::Test, Hub::Output {
 protected:
  void join(int rank, Hello hello = {}) {
    hello.rank = rank;
    hello.world_size = 3;
    hub.connected(rank, "10.0.0." + std::to_string(rank), false, now);
    tell(rank, hello);
  }
  void join_all() {
    for (const int rank : {2, 0, 1}) join(rank);
  }
  void tell(int connection, const Message& message) {
    hub.received(connection, encode_message(message), now);
  }

  template <class T>
  std::vector<T> sent_to(int connection) {
    std::vector<T> found;
    for (const Message& message : sent[connection]) {
      if (const T* wanted = std::get_if<T>(&message)) found.push_back(*wanted);
    }
    return found;
  }

  static CallWait in_call(std::uint64_t number) {
    return {.group = std::string(world_id), .call = {number, "barrier", "", "a.cpp:1"}};
  }

  void send(const std::vector<ConnectionId>& to, const std::string& body) override {
    for (const auto connection : to) sent[connection].push_back(decode_message(body).value());
  }
  void drop(ConnectionId connection) override { dropped.push_back(connection); }
  void failed(const Failure& failure) override { failures.push_back(failure); }
  void finished() override {}

  std::map<ConnectionId, std::vector<Message>> sent;
  std::vector<ConnectionId> dropped;
  std::vector<Failure> failures;
  Deadline now{};
  Hub hub{{.world_size = 3}, *this};
};

TEST_F(HubTest, NodesComeFromHostsAndLauncherNumbers) {
  join(0, {.hostname = "a", .launcher_node = 0, .backends = {"nccl", "gloo"}, .cpus = {0}});
  join(1, {.hostname = "a", .launcher_node = 1, .backends = {"gloo"}, .cpus = {0}});
  join(2, {.hostname = "a", .launcher_node = 0, .backends = {"nccl", "gloo"}, .cpus = {0}});
  const Membership membership = sent_to<Welcome>(1).at(0).membership;
  EXPECT_EQ(membership.nodes, (std::vector{0, 1, 0}));
  EXPECT_EQ(membership.oversubscribed_nodes, std::vector{0});
  EXPECT_EQ(membership.backends, std::vector<std::string>{"gloo"});
  EXPECT_EQ(membership.server_address, "10.0.0.1");
}

TEST_F(HubTest, ACpuQuotaMakesANodeOversubscribed) {
  for (const int rank : {0, 1, 2}) join(rank, {.cpus = {0, 1, 2, 3}, .cpu_quota = 1.5});
  EXPECT_EQ(sent_to<Welcome>(0).at(0).membership.oversubscribed_nodes, std::vector{0});
}

TEST_F(HubTest, OnlyTheGatherOfResultsMeansThatAFunctionHasReturned) {
  join_all();
  const auto report = [&](int rank, const PastCall& call) {
    tell(rank, Status{.changed = {{std::string(world_id), {call}}}});
    tell(rank, Inquiry{Inquiry::Reason::mismatch, 0, in_call(1)});
  };
  report(0, {1, "run", "", "a.cpp:1"});
  report(1, {1, "barrier", "", "a.cpp:2"});
  report(2, {.number = 1, .name = "any name", .gathers_results = true});
  EXPECT_EQ(failures.at(0).kind, Failure::Kind::left_early);
  EXPECT_EQ(failures.at(0).rank, 2);
}

TEST_F(HubTest, OtherSettingsAreBlamedOnTheirRankThoughItArrivesBeforeRankZero) {
  join(1, {.shared_settings = "checks=off"});
  join(0);
  for (const int rank : {0, 1}) {
    const Failure failure = sent_to<Failed>(rank).at(0).failure;
    EXPECT_EQ(failure.rank, 1);
    EXPECT_THAT(failure.message, HasSubstr("and rank 1 has checks=off"));
  }
}

TEST_F(HubTest, AnUnauthenticatedConnectionCannotUseTheStoreOrStay) {
  join_all();
  tell(0, Set{"key", "value"});
  hub.connected(7, "", false, now);
  hub.connected(8, "", false, now);
  tell(7, Get{1, "key"});
  hub.tick(now + 11s);
  EXPECT_TRUE(sent[7].empty());
  EXPECT_EQ(dropped, (std::vector<ConnectionId>{7, 8}));
  EXPECT_TRUE(failures.empty());
}

TEST_F(HubTest, TheServerRankIsAdmittedHoweverManyConnectionsComeBeforeItsHello) {
  hub.connected_to_own_rank(0);
  for (int other = 10; other < 5000; ++other) hub.connected(other, "", false, now);
  hub.out_of_descriptors("too many open files", now + 1s);
  hub.tick(now + 11s);
  join(1);
  join(2);
  hub.out_of_descriptors("too many open files", now + 11s);
  tell(0, Hello{.rank = 0, .world_size = 3});
  EXPECT_EQ(dropped.size(), 4990U);
  EXPECT_TRUE(failures.empty());
  EXPECT_EQ(sent_to<Welcome>(0).size(), 1U);
}

TEST_F(HubTest, ADeathOutranksTheTransportErrorThatCameFirst) {
  join_all();
  tell(0, Inquiry{Inquiry::Reason::transport, 0, in_call(1), "connection reset"});
  hub.disconnected(2);
  hub.tick(now + 1s);
  ASSERT_EQ(failures.size(), 1U);
  EXPECT_EQ(failures[0].rank, 2);
}

TEST_F(HubTest, AMismatchOutranksTheTransportErrorThatCameFirst) {
  join_all();
  tell(0, Inquiry{Inquiry::Reason::transport, 0, in_call(1), "message truncated"});
  for (const int rank : {1, 2, 0}) tell(rank, Inquiry{Inquiry::Reason::mismatch, 0, in_call(1)});
  hub.tick(now + 1s);
  ASSERT_EQ(failures.size(), 1U);
  EXPECT_EQ(failures[0].kind, Failure::Kind::mismatch);
}

TEST_F(HubTest, ATransportErrorWithNoOtherCauseStands) {
  join_all();
  tell(1, Inquiry{Inquiry::Reason::transport, 0, in_call(1), "bad cable"});
  EXPECT_TRUE(failures.empty());
  hub.tick(now + 1s);
  EXPECT_EQ(failures.at(0).message, "barrier #1 at a.cpp:1 failed on rank 1: bad cable");
}

TEST_F(HubTest, LeavingFailsOnlyTheCallsThatTheLeaverNeverMade) {
  join_all();
  tell(1, Status{.waits = {in_call(5)}});
  tell(2, Close{1, std::string(world_id), 3, 5});
  hub.disconnected(2);
  EXPECT_TRUE(failures.empty());
  tell(1, Status{.waits = {in_call(6)}});
  EXPECT_THAT(failures.at(0).message, HasSubstr("rank 2 left its scope early, so barrier #6"));
}

TEST_F(HubTest, ARankThatAnswersAndLeavesDoesNotEndThePollForTheOthers) {
  join_all();
  for (const int rank : {1, 2}) tell(rank, Close{1, std::string(world_id), 3, 0});
  tell(2, Inquiry{Inquiry::Reason::timeout, 7, CallWait{.kind = CallKind::leave}});
  tell(1, Status{.poll = 1});
  hub.disconnected(1);
  tell(2, Status{.poll = 1});
  EXPECT_TRUE(sent_to<Reply>(2).empty());
  tell(0, Status{.poll = 1});
  EXPECT_TRUE(failures.empty());
  EXPECT_EQ(sent_to<Reply>(2).size(), 1U);
}

TEST_F(HubTest, AMessageThatNobodyReceivedIsAFailure) {
  join_all();
  tell(0, Close{1, std::string(world_id), 3, 0, {{1, 2, 0}}});
  tell(1, Close{1, std::string(world_id), 3, 0, {{0, 0, 1}}});
  tell(2, Close{1, std::string(world_id), 3, 0});
  EXPECT_EQ(failures.at(0).message, "rank 1 left without receiving message #2 from rank 0");
}

TEST_F(HubTest, AGroupsKeysGoWhenItsLastMemberClosesIt) {
  join_all();
  tell(1, Get{1, "world.1-0/a"});
  tell(0, Set{"world.1-0/a", "gone"});
  tell(0, Set{"world.1-01/a", "kept"});
  for (const int rank : {0, 1}) tell(rank, Close{9, "world.1-0", 2, 0});
  tell(2, Get{1, "world.1-0/a"});
  tell(2, Get{2, "world.1-01/a"});
  EXPECT_EQ(sent_to<Reply>(1).at(0).value, "gone");
  ASSERT_EQ(sent_to<Reply>(2).size(), 1U);
  EXPECT_EQ(sent_to<Reply>(2)[0].value, "kept");
}

TEST_F(HubTest, AllRanksBehindACutAreNamedThoughOneIsOverdueFirst) {
  for (const int rank : {0, 1, 2}) join(rank, {.hostname = "n" + std::to_string(rank)});
  hub.set_silences({{1, 58s}, {2, 59s}});
  EXPECT_TRUE(failures.empty());
  hub.set_silences({{1, 59s}, {2, 60s}});
  EXPECT_THAT(failures.at(0).message,
              HasSubstr("rank 1 and rank 2 have been unreachable for 60 s [host n1, n2]"));
}

TEST_F(HubTest, ARankThatHasLeftMayBecomeUnreachable) {
  join_all();
  tell(2, Close{1, std::string(world_id), 3, 0});
  hub.set_silences({{2, 60s}});
  EXPECT_TRUE(failures.empty());
}

TEST_F(HubTest, ASilentNodeOutranksTheTransportErrorThatItCauses) {
  join_all();
  hub.set_silences({{2, 40s}});
  tell(0, Inquiry{Inquiry::Reason::transport, 0, in_call(1), "connection timed out"});
  hub.tick(now + 1s);
  EXPECT_THAT(failures.at(0).message, HasSubstr("rank 2 has been unreachable for 40 s"));
}

}  // namespace
}  // namespace cohort::detail
