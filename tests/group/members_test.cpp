// Groups that only their members make.
#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class MembersAlone : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, MembersAlone, testing::ValuesIn(transports()), backend_name);

TEST_P(MembersAlone, MakeGroupsWhileTheOthersAreElsewhere) {
  on_ranks(GetParam(), 3, [](int rank) {
    // The ranks end up having made different numbers of groups, and some lists twice.
    for (const std::vector<int>& ranks :
         std::vector<std::vector<int>>{{0, 1}, {2, 0}, {0, 1}, {1}, {2, 1, 0}, {1, 2}}) {
      if (std::ranges::count(ranks, rank) == 0) continue;
      const Communicator group = world().new_group_among(ranks);
      EXPECT_EQ(group.all_gather_value(rank), ranks);
      const Communicator inner = group.new_group_among({group.get_rank()});
      EXPECT_EQ(inner.to_world_rank(0), rank);
    }
    EXPECT_EQ(new_group({0, 1, 2})->all_reduce_value(rank), 3);
  });
}

TEST(MembersMistakes, BadListsAreRefused) {
  on_ranks("shm", 2, [](int rank) {
    const auto error_for = [](const std::vector<int>& ranks) {
      return error_of([&] { (void)world().new_group_among(ranks); });
    };
    EXPECT_THAT(error_for({1 - rank}), HasSubstr("only members"));
    EXPECT_THAT(error_for({rank, rank}), HasSubstr("listed twice"));
    EXPECT_THAT(error_for({rank, 2}), HasSubstr("ranks 0 to 1"));
    EXPECT_EQ(all_reduce_value(1), 2);
  });
}

TEST(MembersMistakes, ListsThatDifferAreADeadlockThatShowsBoth) {
  const auto body = [](int rank) { (void)world().new_group_among({rank, 1 - rank}); };
  EXPECT_THAT(failure_of("shm", 2, body),
              AllOf(HasSubstr("deadlock"), HasSubstr("the group [0, 1] at members_test.cpp"),
                    HasSubstr("the group [1, 0]")));
}

TEST(MembersMistakes, TheTimeoutNamesTheMemberThatIsMissing) {
  const auto body = [](int rank) {
    if (rank == 1) return std::this_thread::sleep_for(5s);
    (void)world().new_group_among({0, 1, 2}, {.timeout = 1s});
  };
  EXPECT_THAT(failure_of("shm", 3, body), HasSubstr("timed out after 1 s, waiting for rank 1\n"));
}

}  // namespace
}  // namespace cohort::test
