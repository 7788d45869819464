// The sampler's random numbers and its shuffle. Checkpoints rely on both, so for a given seed and
// epoch their results must never change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace cohort::detail {

/// SplitMix64. The standard's shuffle and distributions differ between libraries, so they are not
/// used. Its state is a counter, so any of its numbers can be had without those before it.
class EpochRandom {
 public:
  // Two rounds of mixing keep (seed, epoch + 1) apart from (seed + 1, epoch).
  EpochRandom(std::uint64_t seed, std::uint64_t epoch)
      : start_(mix(mix(seed + step) + epoch + step)) {}

  /// The number with this index, counted from 0.
  [[nodiscard]] std::uint64_t at(std::uint64_t index) const {
    return mix(start_ + ((index + 1) * step));
  }

  /// The same as a fraction from 0 up to, but not including, 1.
  [[nodiscard]] double fraction_at(std::uint64_t index) const {
    return static_cast<double>(at(index) >> 11U) * 0x1p-53;
  }

  /// Whether a number must be passed over, because `number % limit` would favour small results.
  static bool is_biased(std::uint64_t number, std::uint64_t limit) {
    return number < limit && number < (0 - limit) % limit;
  }

 private:
  static constexpr std::uint64_t step = 0x9E3779B97F4A7C15U;

  static std::uint64_t mix(std::uint64_t value) {
    value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9U;
    value = (value ^ (value >> 27U)) * 0x94D049BB133111EBU;
    return value ^ (value >> 31U);
  }

  std::uint64_t start_;
};

/// A Fisher-Yates shuffle that starts at the last position.
template <class Index>
void shuffle_order(std::vector<Index>& order, const EpochRandom& random) {
  std::uint64_t drawn = 0;
  for (std::size_t left = order.size(); left > 1;) {
    const std::uint64_t number = random.at(drawn++);
    if (EpochRandom::is_biased(number, left)) continue;
    std::swap(order[left - 1], order[number % left]);
    --left;
  }
}

/// Replaces each position by what `shuffle_order` puts there among the numbers below `count`. It
/// takes time in proportion to `count`, but memory in proportion to the positions.
void look_up_shuffled(std::vector<std::size_t>& positions, std::size_t count,
                      const EpochRandom& random);

}  // namespace cohort::detail
