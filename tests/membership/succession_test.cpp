// Who is in the next generation, and whether it is large enough.
#include "membership/succession.hpp"

#include <gmock/gmock.h>

namespace cohort::detail::membership {
namespace {

using ::testing::ElementsAre;
using Shortage = Generation::Shortage;
using Occasion = Reason::Occasion;

// Processes 1 and 2 are on one node, and 3 and 4 on another.
class Succession : public ::testing::Test {
 protected:
  void start(int min_ranks, int spare) {
    current = {.min_ranks = min_ranks};
    for (const ProcessId id : {1, 2, 3, 4})
      current.members.push_back({.id = id, .node = id <= 2 ? "a" : "b", .spare = spare});
  }

  void regroup(const std::vector<int>& voters, Occasion occasion = Occasion::failure,
               const std::vector<Process>& newcomers = {}, const std::vector<int>& leavers = {}) {
    std::map<int, Vote> votes;
    for (const int rank : voters) votes[rank] = {};
    for (const int rank : leavers) votes[rank].wants_to_leave = true;
    current = draft_successor(current, {occasion}, votes, [&](const auto&) { return newcomers; });
  }

  [[nodiscard]] std::vector<ProcessId> ids() const {
    std::vector<ProcessId> all(current.members.size());
    std::ranges::transform(current.members, all.begin(), &Process::id);
    return all;
  }

  Generation current;
};

TEST_F(Succession, SurvivorsKeepTheirOrderAndANewcomerJoinsItsNode) {
  start(1, 0);
  regroup({1, 2, 3}, Occasion::failure, {{.id = 9, .node = "c"}, {.id = 8, .node = "a"}});
  EXPECT_THAT(ids(), ElementsAre(2, 8, 3, 4, 9));
  EXPECT_THAT(current.lost_ranks, ElementsAre(0));
}

TEST_F(Succession, TooFewRanksWaitOnlyWhileReplacementsAreOwed) {
  start(4, 1);
  regroup({0, 1, 2});
  EXPECT_EQ(current.shortage, Shortage::awaits_replacements);
  regroup({0, 1, 2}, Occasion::replacements, {{.id = 5, .node = "b", .is_replacement = true}});
  EXPECT_EQ(current.shortage, Shortage::none);
  // The other node's spare worker is of no use to this one.
  regroup({0, 1, 3});
  EXPECT_EQ(current.shortage, Shortage::final);
  regroup({0, 1, 2}, Occasion::failure, {{.id = 6, .node = "c"}});
  EXPECT_EQ(current.shortage, Shortage::final);
}

TEST_F(Succession, RanksLeaveOnlyAtACommitAndOnlyIfEnoughStay) {
  start(2, 0);
  regroup({0, 1}, Occasion::failure, {}, {2, 3});
  EXPECT_THAT(ids(), ElementsAre(1, 2, 3, 4));
  regroup({0, 1}, Occasion::commit, {}, {2, 3});
  EXPECT_THAT(ids(), ElementsAre(1, 2));
  regroup({0}, Occasion::commit, {}, {1});
  EXPECT_THAT(ids(), ElementsAre(1, 2));
  EXPECT_EQ(current.shortage, Shortage::final);
}

TEST_F(Succession, NewcomersAloneCannotTakeOver) {
  start(1, 0);
  regroup({}, Occasion::commit, {{.id = 9, .node = "c"}}, {0, 1, 2, 3});
  EXPECT_THAT(ids(), ElementsAre(1, 2, 3, 4));
}

}  // namespace
}  // namespace cohort::detail::membership
