// The groups of a RankGrid.
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

TEST(RankGrid, PutsNeighboursAlongTheLastAxis) {
  on_ranks("shm", 6, [](int rank) {
    const RankGrid grid({{"data"}, {"one", 1}, {"tensor", 3}});
    const int first = rank / 3 * 3;
    EXPECT_THAT(grid["tensor"].all_gather_value(rank), ElementsAre(first, first + 1, first + 2));
    EXPECT_THAT(grid["data"].all_gather_value(rank), ElementsAre(rank % 3, (rank % 3) + 3));
    EXPECT_THAT(grid["one"].all_gather_value(rank), ElementsAre(rank));
    EXPECT_EQ(RankGrid({{"inner"}}, grid["tensor"])["inner"].get_rank(), rank % 3);
    EXPECT_THAT(error_of([&] { static_cast<void>(grid["model"]); }),
                HasSubstr("no axis \"model\", only \"data\", \"one\", \"tensor\""));
  });
}

TEST(RankGrid, RefusesAxesThatDoNotFit) {
  on_ranks("shm", 4, [](int) {
    for (const auto& axes : std::vector<std::vector<GridAxis>>{{{"a"}, {"b", 3}},
                                                               {{"a", 2}},
                                                               {{"a"}, {"b"}},
                                                               {{"a", 0}},
                                                               {{"a", -2}, {"b", -2}},
                                                               {}}) {
      EXPECT_THAT(error_of([&] { RankGrid{axes}; }), HasSubstr("do not fit 4 ranks"));
    }
    EXPECT_THAT(error_of([] { RankGrid({{"a", 2}, {"a", 2}}); }), HasSubstr("two axes are named"));
  });
  EXPECT_THAT(failure_of("shm", 2, [](int rank) { RankGrid({{"a"}, {"b", 1 + rank}}); }),
              HasSubstr("rank 1 has \"b\" = 2"));
}

}  // namespace
}  // namespace cohort::test
