// `DistributedSampler`: its order, and a rank's share of it, which costs little memory.
#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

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

// A rank's positions from `begin` up to `end`, picked out of the whole order.
std::vector<std::size_t> pick(const std::vector<std::size_t>& order, std::size_t begin,
                              std::size_t end, const SamplerOptions& options) {
  std::vector<std::size_t> picked;
  for (std::size_t at = begin; at < end; ++at) {
    if (std::cmp_equal(at % *options.world_size, *options.rank))
      picked.push_back(order[at % order.size()]);
  }
  return picked;
}

TEST(SamplerShare, IsPartOfTheWholeOrder) {
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 600; ++trial) {
    SCOPED_TRACE(trial);
    const std::size_t count = 1 + (random() % (trial % 2 == 0 ? 2000 : 200));
    const std::size_t ranks = 1 + (random() % (trial % 5 == 0 ? 8 : 400));
    const std::uint64_t epoch = random();
    const auto tail = static_cast<Tail>(random() % 3);
    std::vector<std::size_t> given(count);
    for (std::size_t& sample : given) sample = random() % 1000;
    SamplerOptions options{.shuffle = random() % 4 != 0, .seed = random(), .tail = tail};
    const auto make = [&] {
      if (trial % 3 == 0) return DistributedSampler(count, options);
      if (trial % 3 == 1) return DistributedSampler::from_order(given, options);
      return DistributedSampler::from_weights({1, 0, 2.5, 7, 3}, count, options);
    };
    const std::vector<std::size_t> order = make().indices(epoch);
    options.rank = random() % ranks;
    options.world_size = ranks;

    const std::size_t consumed = random() % count;
    std::size_t left = count - consumed;
    if (tail != Tail::exact) left = (tail == Tail::pad ? left + ranks - 1 : left) / ranks * ranks;
    ASSERT_EQ(make().indices(epoch, consumed), pick(order, consumed, consumed + left, options));

    const std::size_t global_size = ranks + (random() % 100);
    std::size_t begin = random() % 2 * global_size;
    for (const Batch& batch : make().batches(epoch, global_size, begin / global_size)) {
      ASSERT_EQ(batch.indices, pick(order, begin, begin + batch.global_size, options));
      begin += global_size;
    }
    EXPECT_GT(begin + (tail == Tail::drop ? global_size : 1), count);
  }
}

// In this epoch the 101st random number is 0, which the shuffle must pass over. The values come
// from a separate implementation in Python.
TEST(SamplerShare, PassesOverABiasedNumberAsTheWholeOrderDoes) {
  constexpr std::uint64_t epoch = 17'955'976'605'058'594'888U;
  const SamplerOptions options{.rank = 7, .world_size = 200};
  const auto expected = ElementsAre(457, 247, 901, 563, 517);
  EXPECT_THAT(DistributedSampler(1000, options).indices(epoch), expected);
  EXPECT_THAT(pick(DistributedSampler(1000).indices(epoch), 0, 1000, options), expected);
}

long peak_mib() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss / 1024;
}

TEST(SamplerShare, TakesMemoryByTheShare) {
  on_ranks("shm", 1, [](int /*rank*/) {
    // The whole orders would take 763 MiB and 76 MiB.
    constexpr std::size_t count = 100'000'000;
    const long before = peak_mib();
    EXPECT_EQ(DistributedSampler(count / 10, {.rank = 7, .world_size = 1000}).indices().size(),
              10'000U);
    EXPECT_LT(peak_mib() - before, 16);
    for (const Tail tail : {Tail::pad, Tail::drop, Tail::exact}) {
      const SamplerOptions options{.shuffle = false, .tail = tail, .rank = 7, .world_size = 1000};
      const DistributedSampler sampler(count + 1, options);
      EXPECT_EQ(sampler.indices(3).at(99'999), 99'999'007U);
      EXPECT_EQ(sampler.batches(3, 100'000).at(999).indices.back(), 99'999'007U);
      EXPECT_EQ(DistributedSampler::from_weights({1, 2}, count, options).indices().size(),
                100'000U);
    }
    EXPECT_LT(peak_mib() - before, 128);
  });
}

}  // namespace
}  // namespace cohort::test
