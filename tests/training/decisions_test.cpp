// The parts that need no ranks: the sampler and the Coordinator's state machine.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/ranks.hpp"
#include "training/negotiator.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Indices = std::vector<std::size_t>;

SamplerOptions on_rank(int rank, int size, SamplerOptions options) {
  options.rank = rank;
  options.world_size = size;
  return options;
}

std::vector<Indices> shares(std::size_t count, int size, const SamplerOptions& options,
                            std::size_t consumed = 0) {
  std::vector<Indices> all;
  for (int rank = 0; rank < size; ++rank) {
    const DistributedSampler sampler(count, on_rank(rank, size, options));
    all.push_back(sampler.indices(0, consumed));
    EXPECT_EQ(sampler.size(), sampler.indices(0).size());
  }
  return all;
}

Indices sorted_union(const std::vector<Indices>& parts) {
  Indices all;
  for (const Indices& part : parts) all.insert(all.end(), part.begin(), part.end());
  std::ranges::sort(all);
  return all;
}

Indices up_to(std::size_t count) {
  Indices all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

TEST(Sampler, DealsAsPyTorchDoes) {
  using All = std::vector<Indices>;
  EXPECT_EQ(shares(10, 4, {.shuffle = false}), (All{{0, 4, 8}, {1, 5, 9}, {2, 6, 0}, {3, 7, 1}}));
  EXPECT_EQ(shares(10, 4, {.shuffle = false, .tail = Tail::drop}),
            (All{{0, 4}, {1, 5}, {2, 6}, {3, 7}}));
  EXPECT_EQ(shares(2, 5, {.shuffle = false}), (All{{0}, {1}, {0}, {1}, {0}}));
  EXPECT_EQ(shares(2, 3, {.tail = Tail::drop}), All(3));
  EXPECT_EQ(shares(0, 3, {}), All(3));
}

TEST(Sampler, ExactTailCountsEachSampleOnce) {
  for (std::size_t count = 0; count < 20; ++count) {
    for (int size = 1; size < 8; ++size) {
      EXPECT_EQ(sorted_union(shares(count, size, {.seed = count, .tail = Tail::exact})),
                up_to(count));
    }
  }
}

// The values come from a separate implementation in Python. Checkpoints rely on them.
TEST(Sampler, OrderDependsOnSeedAndEpochAlone) {
  const DistributedSampler sampler(10, {.seed = 7});
  EXPECT_THAT(sampler.indices(0), ElementsAre(2, 0, 5, 7, 3, 9, 8, 1, 4, 6));
  EXPECT_THAT(sampler.indices(1), ElementsAre(7, 4, 5, 6, 1, 2, 0, 8, 3, 9));
  EXPECT_NE(DistributedSampler(10, {.seed = 8}).indices(0), sampler.indices(1));
}

TEST(Sampler, AnOrderOfOnesOwnIsShuffledOnlyOnRequest) {
  const std::vector<std::size_t> order{7, 6, 5, 4, 3, 2, 1, 0};
  EXPECT_EQ(DistributedSampler::from_order(order, {.tail = Tail::exact}).indices(), order);
  EXPECT_NE(DistributedSampler::from_order(order, {.shuffle = true}).indices(), order);
}

TEST(Sampler, ResumesOnAnotherNumberOfRanks) {
  const SamplerOptions options{.seed = 3, .tail = Tail::exact};
  std::vector<Indices> seen = shares(101, 4, options);
  for (Indices& share : seen) share.resize(10);
  for (const Indices& share : shares(101, 3, options, 40)) seen.push_back(share);
  EXPECT_EQ(sorted_union(seen), up_to(101));

  for (const Indices& share : shares(101, 3, {}, 40)) EXPECT_EQ(share.size(), 21U);
  EXPECT_THAT(DistributedSampler(101).indices(0, 101), IsEmpty());
}

TEST(Sampler, GlobalBatchKeepsItsSizeAndItsSamples) {
  for (const auto& [tail, last] :
       {std::pair{Tail::exact, 1U}, {Tail::pad, 3U}, {Tail::drop, 128U}}) {
    const std::vector<Batch> whole = DistributedSampler(385, {.tail = tail}).batches(2, 128);
    ASSERT_EQ(whole.size(), tail == Tail::drop ? 3U : 4U);
    for (std::size_t step = 0; step < whole.size(); ++step) {
      const std::size_t expected = step + 1 == whole.size() ? last : 128;
      std::vector<Indices> parts;
      for (int rank = 0; rank < 3; ++rank) {
        const auto rest =
            DistributedSampler(385, on_rank(rank, 3, {.tail = tail})).batches(2, 128, step);
        ASSERT_EQ(rest.size(), whole.size() - step);
        EXPECT_EQ(rest[0].global_size, expected);
        EXPECT_NEAR(rest[0].indices.size(), expected / 3.0, 0.7);
        parts.push_back(rest[0].indices);
      }
      EXPECT_EQ(sorted_union(parts).size(), expected);
      if (expected != 3) {
        EXPECT_EQ(sorted_union(parts), sorted_union({whole[step].indices}));
      }
    }
  }
}

TEST(Sampler, ShardsAnOrderOrWeightsOfTheUser) {
  const Indices order{50, 40, 40, 20, 10};
  EXPECT_EQ(DistributedSampler::from_order(order).indices(4), order);
  EXPECT_THAT(DistributedSampler::from_order(order, on_rank(1, 2, {.shuffle = false})).indices(),
              ElementsAre(40, 20, 50));

  const auto weighted = [](const SamplerOptions& options) {
    return DistributedSampler::from_weights({0, 1, 0, 3, 0}, 8000, options).indices(1);
  };
  const Indices all = weighted({});
  EXPECT_NEAR(std::ranges::count(all, 1), 2000, 200);
  EXPECT_EQ(std::ranges::count(all, 1) + std::ranges::count(all, 3), 8000);
  EXPECT_EQ(sorted_union({weighted(on_rank(0, 2, {})), weighted(on_rank(1, 2, {}))}),
            sorted_union({all}));
}

TEST(Sampler, MadeBeforeTheSpawnFollowsEachRank) {
  const DistributedSampler sampler(4, {.shuffle = false});
  on_ranks("shm", 2,
           [&](int rank) { EXPECT_THAT(sampler.indices(), ElementsAre(rank, rank + 2)); });
}

TEST(Sampler, RefusesBadArguments) {
  using Sampler = DistributedSampler;
  EXPECT_THAT(error_of([] { return Sampler(5, on_rank(2, 2, {})); }), HasSubstr("no rank 2"));
  EXPECT_THAT(error_of([] { return Sampler(5, {.rank = 0}); }), HasSubstr("both"));
  EXPECT_THAT(error_of([] { return Sampler(SIZE_MAX); }), HasSubstr("too many"));
  EXPECT_THAT(error_of([] { return Sampler(5).batches(0, 0); }), HasSubstr("empty"));
  EXPECT_THAT(error_of([] { return Sampler(5, on_rank(0, 3, {})).batches(0, 2); }),
              HasSubstr("without a sample"));
  EXPECT_THAT(error_of([] { return Sampler::from_weights({1, -1}, 5); }),
              HasSubstr("weight 1 is -1"));
  EXPECT_THAT(error_of([] { return Sampler::from_weights({NAN}, 5); }),
              HasSubstr("weight 0 is nan"));
  EXPECT_THAT(error_of([] { return Sampler::from_weights({0, 0}, 5); }), HasSubstr("no sample"));
}

using detail::Batches;
using detail::NamedCall;
using detail::Negotiator;
using detail::Report;

NamedCall floats(const std::string& name, std::uint64_t count = 4, Op op = Op::sum) {
  return {name, {.type = DataType::float32, .op = op, .count = count}};
}

Report fresh(std::vector<NamedCall> requests) { return {.fresh = std::move(requests)}; }
Report joined() { return {.presence = detail::Presence::joined}; }

TEST(Negotiator, RunsWhatAllRanksHaveAndNamesWhoIsMissing) {
  Negotiator negotiator({4, 5, 9}, 1024);
  const auto first = negotiator.resolve(
      {fresh({floats("b")}), fresh({floats("b"), floats("a")}), fresh({floats("b")})});
  const auto a = negotiator.find(floats("a")).value();
  const auto b = negotiator.find(floats("b")).value();
  EXPECT_EQ(first.batches, Batches{{b}});
  EXPECT_THAT(negotiator.absence(a).missing, ElementsAre(4, 9));
  EXPECT_EQ(negotiator.absence(a).first_present, 1);

  EXPECT_THAT(negotiator.resolve({{.cached = {a}}, {}, {}}).batches, IsEmpty());
  EXPECT_THAT(negotiator.absence(a).missing, ElementsAre(9));
  EXPECT_EQ(negotiator.agree({a, b}), (Batches{{a, b}}));
  EXPECT_FALSE(negotiator.is_waiting(a));
}

TEST(Negotiator, FusesLikeWithLikeUpToTheLimit) {
  const Report all = fresh({floats("a", 100), floats("b", 100, Op::max), floats("c", 100),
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
    const Report report = fresh({floats("x", count)});
    EXPECT_EQ(negotiator.resolve({report, report}).batches, Batches{{0}});
  }
  const auto differ = [&] { return negotiator.resolve({{{0}, {}, {}}, fresh({floats("x", 7)})}); };
  EXPECT_EQ(
      error_of<MismatchError>(differ),
      "cohort: tensor \"x\" differs between ranks: rank 0 passed all_reduce of 8 float32 (sum), "
      "rank 1 passed all_reduce of 7 float32 (sum)");
}

TEST(Negotiator, ComparesANameWithWhatEarlierRoundsReported) {
  Negotiator negotiator({0, 1, 2}, 1024);
  EXPECT_THAT(negotiator.resolve({{}, {}, fresh({floats("x", 8)})}).batches, IsEmpty());
  const auto differ = [&] { return negotiator.resolve({fresh({floats("x", 7)}), {}, {}}); };
  EXPECT_THAT(
      error_of<MismatchError>(differ),
      HasSubstr("rank 0 passed all_reduce of 7 float32 (sum), rank 2 passed all_reduce of 8"));
}

TEST(Negotiator, CacheStaysBoundedAndKeepsWhatIsPending) {
  Negotiator negotiator({0, 1}, 1024, 8);
  for (int step = 0; step < 100; ++step) {
    const NamedCall once = floats("loss " + std::to_string(step));
    Report waiter = fresh({once});
    if (step == 0) waiter.fresh.push_back(floats("slow"));
    const auto resolution = negotiator.resolve({waiter, fresh({once})});
    EXPECT_EQ(resolution.batches, Batches{{negotiator.find(once).value()}});
    EXPECT_LE(negotiator.slot_count(), 10U);
  }
  const auto slow = negotiator.find(floats("slow")).value();
  EXPECT_EQ(negotiator.resolve({{}, {.cached = {slow}}}).batches, Batches{{slow}});
}

TEST(Negotiator, JoinedRanksAreNotWaitedForUnlessTheirDataIsNeeded) {
  Negotiator negotiator({0, 1, 2}, 1024);
  EXPECT_EQ(negotiator.resolve({joined(), fresh({floats("x")}), joined()}).batches, Batches{{0}});
  EXPECT_EQ(negotiator.active_count(), 1);
  EXPECT_THAT(negotiator.resolve({joined(), joined(), joined()}).last_to_join, ElementsAre(1));
  EXPECT_EQ(negotiator.active_count(), 3);

  const Report wants = fresh({{"y", {.operation = Operation::broadcast, .root = 2, .count = 1}}});
  EXPECT_THAT(error_of<MismatchError>([&] { return negotiator.resolve({wants, wants, joined()}); }),
              AllOf(HasSubstr("\"y\""), HasSubstr("rank 2, which has joined")));
}

}  // namespace
}  // namespace cohort::test
