// A rank's share of a large order: it is the same as in the whole order, and costs little memory.
#include <sys/resource.h>

#include <random>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using testing::ElementsAre;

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
