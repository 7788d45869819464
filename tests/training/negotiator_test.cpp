// The Coordinator's state machine, which needs no ranks.

#include "training/negotiator.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using detail::Batches;
using detail::NamedCall;
using detail::Negotiator;
using detail::Report;

NamedCall floats(const std::string& name, std::uint64_t count = 4, Op op = Op::sum) {
  return {name, {.type = DataType::float32, .op = op, .count = count}};
}

Report uncached(std::vector<NamedCall> requests) { return {.uncached = std::move(requests)}; }
Report joined() { return {.state = detail::RankState::joined}; }

TEST(Negotiator, RunsWhatAllRanksHaveAndNamesWhoIsMissing) {
  Negotiator negotiator({4, 5, 9}, 1024);
  const auto first = negotiator.resolve(
      {uncached({floats("b")}), uncached({floats("b"), floats("a")}), uncached({floats("b")})});
  const auto a = negotiator.find(floats("a")).value();
  const auto b = negotiator.find(floats("b")).value();
  EXPECT_EQ(first.batches, Batches{{b}});
  EXPECT_THAT(negotiator.missing_ranks(a), ElementsAre(4, 9));
  EXPECT_EQ(negotiator.first_submitter(a), 1);

  EXPECT_THAT(negotiator.resolve({{.cached = {a}}, {}, {}}).batches, IsEmpty());
  EXPECT_THAT(negotiator.missing_ranks(a), ElementsAre(9));
  EXPECT_EQ(negotiator.agree({a, b}), (Batches{{a, b}}));
  EXPECT_FALSE(negotiator.is_waiting(a));
}

TEST(Negotiator, FusesLikeWithLikeUpToTheLimit) {
  const Report all = uncached({floats("a", 100), floats("b", 100, Op::max), floats("c", 100),
                               floats("d", 100), floats("e", 1), floats("f", 1 << 20)});
  EXPECT_EQ(Negotiator({0, 1}, 810).resolve({all, all}).batches,
            (Batches{{0, 2}, {1}, {3, 4}, {5}}));
  EXPECT_EQ(Negotiator({0, 1}, 1 << 30).resolve({all, all}).batches,
            (Batches{{0, 2, 3, 4}, {1}, {5}}));
  EXPECT_EQ(Negotiator({0, 1}, 0).resolve({all, all}).batches.size(), 6U);
}

TEST(Negotiator, ACachedNameMayChangeOnAllRanksButNotOnOne) {
  Negotiator negotiator({0, 1}, 1024);
  for (const std::uint64_t count : {4, 8}) {
    EXPECT_FALSE(negotiator.find(floats("x", count)));
    const Report report = uncached({floats("x", count)});
    EXPECT_EQ(negotiator.resolve({report, report}).batches, Batches{{0}});
  }
  const auto differ = [&] {
    return negotiator.resolve({{{0}, {}, {}}, uncached({floats("x", 7)})});
  };
  EXPECT_EQ(
      error_of<MismatchError>(differ),
      "cohort: tensor \"x\" differs between ranks: rank 0 passed all_reduce of 8 float32 (sum), "
      "rank 1 passed all_reduce of 7 float32 (sum)");
}

TEST(Negotiator, ComparesANameWithWhatEarlierRoundsReported) {
  Negotiator negotiator({0, 1, 2}, 1024);
  EXPECT_THAT(negotiator.resolve({{}, {}, uncached({floats("x", 8)})}).batches, IsEmpty());
  const auto differ = [&] { return negotiator.resolve({uncached({floats("x", 7)}), {}, {}}); };
  EXPECT_THAT(
      error_of<MismatchError>(differ),
      HasSubstr("rank 0 passed all_reduce of 7 float32 (sum), rank 2 passed all_reduce of 8"));
}

TEST(Negotiator, CacheStaysBoundedAndKeepsWhatIsPending) {
  Negotiator negotiator({0, 1}, 1024, 8);
  for (int step = 0; step < 100; ++step) {
    const NamedCall once = floats("loss " + std::to_string(step));
    Report waiter = uncached({once});
    if (step == 0) waiter.uncached.push_back(floats("slow"));
    const auto resolution = negotiator.resolve({waiter, uncached({once})});
    EXPECT_EQ(resolution.batches, Batches{{negotiator.find(once).value()}});
    EXPECT_LE(negotiator.slot_count(), 10U);
  }
  const auto slow = negotiator.find(floats("slow")).value();
  EXPECT_EQ(negotiator.resolve({{}, {.cached = {slow}}}).batches, Batches{{slow}});
}

TEST(Negotiator, JoinedRanksAreNotWaitedForUnlessTheirDataIsNeeded) {
  Negotiator negotiator({0, 1, 2}, 1024);
  EXPECT_EQ(negotiator.resolve({joined(), uncached({floats("x")}), joined()}).batches,
            Batches{{0}});
  EXPECT_EQ(negotiator.active_count(), 1);
  EXPECT_THAT(negotiator.resolve({joined(), joined(), joined()}).last_to_join, ElementsAre(1));
  EXPECT_EQ(negotiator.active_count(), 3);

  const Report wants =
      uncached({{"y", {.operation = Operation::broadcast, .root = 2, .count = 1}}});
  EXPECT_THAT(error_of<MismatchError>([&] { return negotiator.resolve({wants, wants, joined()}); }),
              AllOf(HasSubstr("\"y\""), HasSubstr("rank 2, which has joined")));
}

}  // namespace
}  // namespace cohort::test
