// `GradientSync`, which averages gradients in buckets as they become ready.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

const std::vector<Parameter> model{{"a", 1001}, {"b", 3}, {"empty", 0}, {"c", 70'001}, {"d", 17}};

std::vector<float> copy_of(const GradientSync& sync, std::size_t index) {
  return {sync.gradient(index).begin(), sync.gradient(index).end()};
}

std::vector<float> ramp(std::size_t index, float start) {
  std::vector<float> values(model[index].count);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = start + ((index + i) % 16);
  return values;
}

// With these small whole numbers, only dividing by 3 before a 16-bit sum rounds.
void averages_in_any_order(int rank, const GradientSyncOptions& options, float tolerance) {
  GradientSync sync(model, options);
  std::vector<std::size_t> order{0, 1, 2, 3, 4};
  std::mt19937 random(rank);
  for (int step = 0; step < 3; ++step) {
    std::ranges::shuffle(order, random);
    for (const std::size_t index : order) {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(sync.gradient(index).data()) % 64, 0U);
      std::ranges::copy(ramp(index, step + (3 * rank)), sync.gradient(index).begin());
      sync.ready(index);
      barrier();
    }
    EXPECT_TRUE(sync.finish());
    for (std::size_t index = 0; index < model.size(); ++index) {
      const auto close = [&](float a, float b) { return std::abs(a - b) <= tolerance * b; };
      EXPECT_TRUE(std::ranges::equal(sync.gradient(index), ramp(index, step + 3), close));
      check_replicas({sync.buffer(index)});
    }
  }
}

void accumulates_and_skips(int rank) {
  GradientSync sync(
      model,
      {.combine = Combine::sum, .passes_per_step = 3, .find_unused = true, .bucket_bytes = 64});
  const auto add = [&](std::size_t index) {
    for (float& value : sync.gradient(index)) value += rank + 1.0F;
    sync.ready(index);
  };
  for (int step = 0; step < 2; ++step) {
    sync.zero();
    sync.gradient(3)[5] = 99;  // A stale value in a parameter that no rank uses.
    for (int pass = 0; pass < 3; ++pass) {
      add(4);
      if (pass == 0) add(0);
      if (rank == step) add(1);
      EXPECT_EQ(sync.finish(), pass == 2);
    }
    EXPECT_THAT(copy_of(sync, 4), Each(18));
    EXPECT_THAT(copy_of(sync, 0), Each(6));
    EXPECT_THAT(copy_of(sync, 1), Each(3 * (step + 1)));
    EXPECT_EQ(sync.gradient(3)[5], 0);
    EXPECT_TRUE(sync.used(1));
    EXPECT_FALSE(sync.used(3));
  }
  sync.zero();
  add(4);
  EXPECT_FALSE(sync.finish());
  sync.flush();
  EXPECT_THAT(copy_of(sync, 4), Each(6));
}

void mixes_types(int rank) {
  GradientSync sync({{"half", 9, DataType::float16}, {"wide", 5, DataType::float64}, {"usual", 2}},
                    {.compression = Compression::float16});
  // Three of these overflow float16 if they are added before they are divided.
  std::ranges::fill(sync.gradient<float16>(0), float16(49152.0F));
  std::ranges::fill(sync.gradient<double>(1), 3.0 * rank);
  std::ranges::fill(sync.gradient(2), 49152.0F);
  for (const std::size_t index : {2, 1, 0}) sync.ready(index);
  sync.finish();
  EXPECT_EQ(sync.gradient<float16>(0)[8], 49152.0F);
  EXPECT_EQ(sync.gradient<double>(1)[4], 3);
  EXPECT_EQ(sync.gradient(2)[1], 49152.0F);
}

void joins(int rank) {
  GradientSync sync({{"w", 4}, {"b", 1}}, {.find_unused = true, .bucket_bytes = 0});
  float weight = 0;
  const auto update = [&] { weight += sync.gradient(0)[3]; };
  for (int batch = 0; batch < 10 + rank; ++batch) {
    std::ranges::fill(sync.gradient(0), 3);
    sync.ready(1);
    sync.ready(0);
    sync.finish();
    update();
  }
  sync.join(update);
  EXPECT_EQ(weight, (10 * 3) + 2 + 1);
}

using Doubles = std::vector<double>;

Doubles adasum_of(std::span<const Doubles> parts) {
  if (parts.size() == 1) return parts[0];
  const std::size_t half = std::bit_ceil(parts.size()) / 2;
  Doubles a = adasum_of(parts.first(half));
  const Doubles b = adasum_of(parts.subspan(half));
  const auto dot = [](auto& x, auto& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const double of_a = dot(a, a) == 0 ? 1 : 1 - (dot(a, b) / (2 * dot(a, a)));
  const double of_b = dot(b, b) == 0 ? 1 : 1 - (dot(a, b) / (2 * dot(b, b)));
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = (of_a * a[i]) + (of_b * b[i]);
  return a;
}

void combines_with_adasum(int rank, Compression compression, double tolerance) {
  const int size = get_world_size();
  GradientSync sync({{"same", 7}, {"apart", 5}, {"mixed", 301}},
                    {.combine = Combine::adasum, .compression = compression});
  std::vector<Doubles> mixed(size, Doubles(301));
  for (int r = 0; r < size; ++r) {
    for (int i = 0; i < 301; ++i) mixed[r][i] = r == 1 ? 0 : (((i * (r + 2)) % 11) - 3) / 8.0;
  }
  std::ranges::fill(sync.gradient(0), 2);
  sync.gradient(1)[rank] = rank + 1.0F;
  std::ranges::copy(mixed[rank], sync.gradient(2).begin());
  for (const std::size_t index : {0, 1, 2}) sync.ready(index);
  sync.finish();

  // Equal gradients are averaged, and orthogonal ones are added.
  EXPECT_THAT(copy_of(sync, 0), Each(2));
  for (int i = 0; i < size; ++i) EXPECT_EQ(sync.gradient(1)[i], i + 1);
  const Doubles expected = adasum_of(mixed);
  for (int i = 0; i < 301; ++i) ASSERT_NEAR(sync.gradient(2)[i], expected[i], tolerance);
  check_replicas({sync.buffer(2)});
}

class GradientSyncOn : public testing::TestWithParam<std::string> {};

TEST_P(GradientSyncOn, CombinesGradientsInEveryMode) {
  on_ranks(GetParam(), 3, [](int rank) {
    averages_in_any_order(rank, {}, 0);
    averages_in_any_order(rank, {.bucket_bytes = 4096}, 0);
    averages_in_any_order(rank, {.compression = Compression::float16, .bucket_bytes = 0}, 2e-3F);
    averages_in_any_order(rank, {.compression = Compression::bfloat16}, 2e-2F);
    accumulates_and_skips(rank);
    mixes_types(rank);
    joins(rank);
    combines_with_adasum(rank, Compression::none, 1e-6);
  });
}

// The first bucket changes although no rank has called finish().
TEST_P(GradientSyncOn, ReducesWhileTheBackwardPassRuns) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "it watches a buffer that another thread writes";
#endif
  on_ranks(GetParam(), 2, [](int rank) {
    GradientSync sync({{"early", 1}, {"late", 1}}, {.bucket_bytes = 0});
    const volatile float& late = sync.gradient(1)[0] = 2.0F * rank;
    sync.ready(1);
    for (int tries = 0; late != 1 && tries < 20'000; ++tries) std::this_thread::sleep_for(1ms);
    EXPECT_TRUE(late == 1);
    sync.ready(0);
    sync.finish();
  });
}

INSTANTIATE_TEST_SUITE_P(Each, GradientSyncOn, testing::ValuesIn(backends()), backend_name);

TEST(GradientSync, AdasumTakesAnyNumberOfRanks) {
  for (const int size : {1, 2, 4, 5}) {
    on_ranks("shm", size, [](int rank) {
      combines_with_adasum(rank, Compression::none, 1e-6);
      combines_with_adasum(rank, Compression::float16, 2e-3);
    });
  }
}

// A mapping for each bucket would pass the kernel's default limit of 65,530.
TEST(GradientSync, TakesAHundredThousandBuckets) {
  on_ranks("shm", 2, [](int rank) {
    constexpr std::size_t count = 100'000;
    GradientSync sync(std::vector<Parameter>(count, {"w", 1}),
                      {.compression = Compression::float16, .bucket_bytes = 0});
    for (std::size_t index = 0; index < count; ++index) {
      sync.gradient(index)[0] = (index % 1000) + (2.0F * rank);
      sync.ready(index);
    }
    sync.finish();
    for (std::size_t index = 0; index < count; ++index) {
      ASSERT_EQ(sync.gradient(index)[0], (index % 1000) + 1);
    }
  });
}

TEST(GradientSync, CompressionRoundsToItsType) {
  for (const auto& [compression, expected] :
       {std::pair{Compression::float16, 1.0F + 0x1p-10F}, {Compression::bfloat16, 1.0F}}) {
    GradientSync sync({{"w", 5000}}, {.compression = compression});
    std::ranges::fill(sync.gradient(0), 1.0F + 0x1p-10F + 0x1p-20F);
    sync.ready(0);
    sync.finish();
    EXPECT_EQ(copy_of(sync, 0), std::vector(5000, expected));
  }
}

TEST(GradientSync, DifferentModelsAreAMismatch) {
  on_ranks("shm", 3, [](int rank) {
    const auto make = [&] { return GradientSync({{"a", 4}, {"fc.bias", rank == 1 ? 9U : 10U}}); };
    EXPECT_THAT(error_of<MismatchError>(make),
                AllOf(HasSubstr("rank 1 has parameter \"fc.bias\" of 9 float32"),
                      HasSubstr("rank 0 has parameter \"fc.bias\" of 10 float32")));
  });
}

TEST(GradientSync, RefusesMisuseAndLosesNothing) {
  EXPECT_THAT(error_of([] { return GradientSync({{"ids", 4, DataType::int32}}); }),
              HasSubstr("\"ids\""));
  EXPECT_THAT(error_of([] { return GradientSync(model, {.passes_per_step = 0}); }),
              HasSubstr("passes_per_step"));
  on_ranks("shm", 2, [](int rank) {
    GradientSync sync({{"w", 1}, {"b", 1}});
    EXPECT_THAT(error_of([&] { sync.ready(2); }), HasSubstr("no parameter 2"));
    EXPECT_THAT(error_of([&] { return sync.gradient<double>(0); }), HasSubstr("not float64"));
    EXPECT_THAT(error_of([&] { sync.join(nullptr); }), HasSubstr("find_unused"));
    sync.gradient(0)[0] = 4.0F * rank;
    sync.ready(0);
    EXPECT_THAT(error_of([&] { sync.ready(0); }), HasSubstr("\"w\" is ready twice"));
    EXPECT_THAT(error_of([&] { sync.zero(); }), HasSubstr("middle of a step"));
    EXPECT_THAT(error_of([&] { sync.finish(); }), HasSubstr("\"b\" was not ready"));
    sync.ready(1);
    sync.finish();
    EXPECT_EQ(sync.gradient(0)[0], 2);
  });
}

}  // namespace
}  // namespace cohort::test
