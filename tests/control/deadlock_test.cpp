// The verdict on ranks that wait, for states that real processes would reach only by chance.
#include "control/deadlock.hpp"

#include <gmock/gmock.h>

namespace cohort::detail {
namespace {

// A rank of two that has been blocked for long in call `number` of one queue of the group "g".
RankView blocked_in(CallKind kind, int peer, std::uint64_t number) {
  RankView view;
  view.arrived = true;
  view.waits = {{.kind = kind, .group = "g", .peer = peer, .call = {number}, .seconds = 10}};
  view.blocked.seconds = 10;
  view.blocked.counts = {{"g", kind, peer, number}};
  if (kind != CallKind::collective) view.blocked.counts.push_back({"g"});
  return view;
}

std::optional<DeadlockDetector::Finding> after_two_polls(const RankViews& first,
                                                         const RankViews& second) {
  DeadlockDetector detector;
  EXPECT_FALSE(detector.conclude(first).has_value());
  return detector.conclude(second);
}

bool is_deadlocked(const RankViews& ranks) {
  const auto finding = after_two_polls(ranks, ranks);
  return finding && finding->is_certain;
}

const RankView receiving = blocked_in(CallKind::recv, 1, 1);
const RankView reducing = blocked_in(CallKind::collective, -1, 3);

TEST(DeadlockVerdict, NeedsEveryRankBlockedAndNoCallUnderWay) {
  EXPECT_TRUE(is_deadlocked({receiving, reducing}));
  EXPECT_TRUE(is_deadlocked({receiving, blocked_in(CallKind::recv, 0, 1)}));
  EXPECT_FALSE(is_deadlocked({receiving, blocked_in(CallKind::send, 0, 1)}));
  EXPECT_FALSE(is_deadlocked({reducing, reducing}));
  RankView busy = reducing;
  busy.blocked.seconds = 0;
  EXPECT_FALSE(is_deadlocked({receiving, busy}));
  RankView stopped = reducing;
  stopped.unresponsive = true;
  EXPECT_FALSE(is_deadlocked({receiving, stopped}));
}

TEST(DeadlockVerdict, AMessageOnASlowLinkIsNone) {
  RankView has_sent = reducing;
  has_sent.blocked.counts.push_back({"g", CallKind::send, 0, 1});
  EXPECT_FALSE(is_deadlocked({receiving, has_sent}));
  EXPECT_TRUE(is_deadlocked({blocked_in(CallKind::recv, 1, 2), has_sent}));
}

TEST(DeadlockVerdict, ARankThatHasDroppedTheGroupHasMadeItsCall) {
  RankView elsewhere = reducing;
  elsewhere.waits[0].group = elsewhere.blocked.counts[0].group = "h";
  RankView last = reducing;
  last.blocked.counts.push_back({"h"});
  EXPECT_FALSE(is_deadlocked({last, elsewhere}));
}

TEST(DeadlockVerdict, NothingMayMoveBetweenTheTwoPolls) {
  RankView called = reducing;
  ++called.blocked.progress;
  EXPECT_FALSE(after_two_polls({receiving, reducing}, {receiving, called}).has_value());
  RankView woke = reducing;
  ++woke.blocked.wakeups;
  EXPECT_FALSE(after_two_polls({receiving, reducing}, {receiving, woke}).has_value());
}

TEST(DeadlockVerdict, AnotherThreadMakesItAWarningThoughAnExceptionPasses) {
  RankView unwinding = receiving;
  unwinding.blocked.unwinding = true;
  EXPECT_EQ(after_two_polls({unwinding, reducing}, {unwinding, reducing}).value().failure.rank, 0);
  RankView threaded = reducing;
  threaded.blocked.free_threads = 1;
  EXPECT_FALSE(after_two_polls({unwinding, threaded}, {unwinding, threaded}).value().is_certain);
}

TEST(DeadlockVerdict, AWarningIsGivenOncePerCallSiteWhateverTheCallIsFor) {
  DeadlockDetector detector;
  const auto warns_at = [&](const char* call_site, const char* subject) {
    RankView threaded = reducing;
    threaded.blocked.free_threads = 1;
    threaded.waits[0].call.call_site = call_site;
    threaded.waits[0].subject = subject;
    return detector.conclude({receiving, threaded}).has_value();
  };
  EXPECT_FALSE(warns_at("my model.cpp:1", "bucket 1"));  // The first poll proves nothing.
  EXPECT_TRUE(warns_at("my model.cpp:1", "bucket 1"));
  EXPECT_FALSE(warns_at("my model.cpp:1", "bucket 2"));
  EXPECT_TRUE(warns_at("my model.cpp:2", "bucket 2"));
}

}  // namespace
}  // namespace cohort::detail
