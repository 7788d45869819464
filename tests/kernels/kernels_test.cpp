// Each instruction set's kernels against scalar arithmetic.
#include "kernels/kernels.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

namespace cohort::detail {
namespace {

template <class T>
T expected_result(const std::vector<T>& operands, Op op) {
  if constexpr (std::is_integral_v<T>) {
    T result = operands[0];
    for (const T x : std::span(operands).subspan(1)) {
      const auto a = std::uint64_t{static_cast<std::make_unsigned_t<T>>(result)};
      const auto b = std::uint64_t{static_cast<std::make_unsigned_t<T>>(x)};
      const std::array results{
          T(a + b), T(a + b), T(a * b), std::min(result, x), std::max(result, x),
          T(a & b), T(a | b), T(a ^ b)};
      result = results.at(static_cast<std::size_t>(op));
    }
    return op == Op::avg ? T(result / T(operands.size())) : result;
  } else {
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    Wide result = operands[0];
    for (const Wide x : std::span(operands).subspan(1)) {
      const bool below = x < result || (x == result && std::signbit(x));
      const bool unordered = std::isnan(x) || std::isnan(result);
      const std::array<Wide, 5> results{result + x, result + x, result * x,
                                        unordered ? NAN
                                        : below   ? x
                                                  : result,
                                        unordered ? NAN
                                        : below   ? result
                                                  : x};
      result = results.at(static_cast<std::size_t>(op));
    }
    return op == Op::avg ? result / static_cast<Wide>(operands.size()) : result;
  }
}

template <class T>
bool same(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return a == b;
  } else {
    const auto [x, y] = std::pair<double, double>(a, b);
    return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
  }
}

// Random bits, which include subnormals and NaN, with special values mixed in.
template <class T>
T random_value(std::mt19937_64& random) {
  if constexpr (!std::is_integral_v<T>) {
    const std::array special{0.0F, -0.0F, INFINITY, -INFINITY, NAN, 1.0F, 1.5F, -2.25F, 65504.0F};
    if (random() % 2 == 0) return special.at(random() % special.size());
  }
  const std::uint64_t bits = random();
  std::array<std::byte, sizeof(T)> bytes{};
  std::memcpy(bytes.data(), &bits, sizeof(T));
  return std::bit_cast<T>(bytes);
}

template <class T>
void check_reductions(const Kernels& set) {
  std::mt19937_64 random(7);
  const Op last = std::is_integral_v<T> ? Op::bit_xor : Op::max;
  for (const auto& [count, ranks] : {std::pair{1, 1}, {15, 2}, {339, 3}, {4133, 4}}) {
    for (int code = 0; code <= static_cast<int>(last); ++code) {
      const auto op = static_cast<Op>(code);
      std::vector<std::vector<T>> data(ranks);
      std::vector<T> expected;
      for (int i = 0; i < count; ++i) {
        std::vector<T> operands;
        operands.reserve(ranks);
        for (auto& input : data) operands.push_back(input.emplace_back(random_value<T>(random)));
        expected.push_back(expected_result(operands, op));
      }
      std::vector<const void*> inputs;
      inputs.reserve(ranks);
      for (const auto& input : data) inputs.push_back(input.data());
      std::vector<T> apart(count + 1, T(5));
      set.reduce(std::array<void*, 2>{data.back().data(), apart.data()}, inputs, count,
                 data_type_of<T>, op);
      SCOPED_TRACE(testing::Message() << set.name << ' ' << name_of(data_type_of<T>) << ' '
                                      << name_of(op) << ' ' << count);
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), apart.begin(), same<T>));
      EXPECT_TRUE(std::equal(expected.begin(), expected.end(), data.back().begin(), same<T>));
      EXPECT_TRUE(same(apart.back(), T(5)));
    }
  }
}

template <class... T>
void check_types(const Kernels& set) {
  (check_reductions<T>(set), ...);
}

TEST(Kernels, EveryInstructionSetAgreesWithScalarArithmetic) {
  for (const Kernels& set : runnable_kernels()) {
    check_types<std::int8_t, std::uint8_t, std::int16_t, std::uint16_t, std::int32_t, std::uint32_t,
                std::int64_t, std::uint64_t, float16, bfloat16, float, double>(set);
  }
}

TEST(Kernels, Float16SurvivesWideningAndRoundsTiesToEven) {
  std::vector<float16> all(0x7C01);
  for (std::size_t bits = 0; bits < all.size(); ++bits)
    all[bits].bits = static_cast<std::uint16_t>(bits);
  for (const Kernels& set : runnable_kernels()) {
    std::vector<float> wide(all.size());
    set.convert(all, wide);
    std::vector<float> halfway(all.size() - 2);
    for (std::size_t i = 0; i < halfway.size(); ++i) halfway[i] = (wide[i] + wide[i + 1]) / 2;
    std::vector<float16> rounded(halfway.size());
    set.convert(halfway, rounded);
    for (int i = 0; i < static_cast<int>(rounded.size()); ++i) {
      const float exact = i < 1024 ? std::ldexp(float(i), -24)
                                   : std::ldexp(float(1024 + (i % 1024)), (i / 1024) - 25);
      ASSERT_EQ(wide[i], exact) << set.name;
      ASSERT_EQ(rounded[i].bits, i + (i % 2)) << set.name;
    }
    EXPECT_EQ(wide.back(), INFINITY);
  }
  EXPECT_EQ(float(float16(65519.0F)), 65504.0F);
  EXPECT_EQ(float(float16(65520.0F)), INFINITY);
  EXPECT_EQ(float(bfloat16(257.0F)), 256.0F);
  EXPECT_EQ(float(bfloat16(259.0F)), 260.0F);
  EXPECT_TRUE(std::isnan(float(bfloat16(std::bit_cast<float>(0x7F800001U)))));
}

TEST(Kernels, DivisionTruncatesTowardZeroAndScalingLeavesItsInput) {
  for (const Kernels& set : runnable_kernels()) {
    std::vector<std::int8_t> integers{-128, -7, 7, 127};
    set.divide(integers, 2);
    EXPECT_EQ(integers, (std::vector<std::int8_t>{-64, -3, 3, 63}));
    set.divide(integers, 300);
    EXPECT_EQ(integers, std::vector<std::int8_t>(4, 0));
    const std::vector<double> in(67, 3);
    std::vector<double> out(67);
    set.scale(in, out, -0.5);
    EXPECT_EQ(out, std::vector<double>(67, -1.5));
  }
}

}  // namespace
}  // namespace cohort::detail
