// The two 16-bit floating-point element types. They only store and convert, so do arithmetic in
// float.
#pragma once

#include <bit>
#include <cstdint>

namespace cohort {

/// IEEE 754 binary16, laid out like CUDA's `__half` and `c10::Half`.
struct float16 {
  std::uint16_t bits = 0;

  constexpr float16() = default;

  /// Rounds to the nearest value, ties to even. Overflow gives infinity.
  constexpr float16(float value) noexcept {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = raw & 0x7FFFFFFFU;
    std::uint32_t result = 0;
    if (magnitude > 0x7F800000U) {  // NaN.
      result = 0x7E00U | ((magnitude >> 13U) & 0x3FFU);
    } else if (magnitude >= 0x47800000U) {  // 65536 or more.
      result = 0x7C00U;
    } else if (magnitude < 0x38800000U) {  // The result is subnormal.
      // One unit in the last place of 0.5F is the smallest float16, so adding 0.5F does the
      // rounding.
      result = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3F000000U;
    } else {
      result = (magnitude - 0x38000000U + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    }
    bits = static_cast<std::uint16_t>(result | ((raw >> 16U) & 0x8000U));
  }

  /// The conversion is exact.
  constexpr operator float() const noexcept {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    std::uint32_t result = 0;
    if (magnitude >= 0x7C00U) {
      result = 0x7F800000U | (magnitude << 13U);
    } else if (magnitude < 0x400U) {
      result = std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
    } else {
      result = (magnitude << 13U) + 0x38000000U;
    }
    return std::bit_cast<float>(result | ((bits & 0x8000U) << 16U));
  }
};

/// The upper half of a float, laid out like CUDA's `__nv_bfloat16` and `c10::BFloat16`.
struct bfloat16 {
  std::uint16_t bits = 0;

  constexpr bfloat16() = default;

  /// Rounds to the nearest value, ties to even.
  constexpr bfloat16(float value) noexcept {
    const auto raw = std::bit_cast<std::uint32_t>(value);
    const bool is_nan = (raw & 0x7FFFFFFFU) > 0x7F800000U;
    const std::uint32_t rounded = is_nan ? raw | 0x400000U : raw + 0x7FFFU + ((raw >> 16U) & 1U);
    bits = static_cast<std::uint16_t>(rounded >> 16U);
  }

  /// The conversion is exact.
  constexpr operator float() const noexcept {
    return std::bit_cast<float>(std::uint32_t{bits} << 16U);
  }
};

}  // namespace cohort
