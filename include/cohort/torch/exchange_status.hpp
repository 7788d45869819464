// What the ranks tell each other when they exchange the gradients of one step. Not public.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cohort/buffer.hpp"

namespace cohort::detail {

// Flags for each rank and for each gradient. An exchange merges them over the ranks by bitwise OR.
class ExchangeStatus {
 public:
  enum RankFlag : std::uint16_t {
    aborted = 1,             // The rank's pass or exchange has failed, so all discard the buckets.
    involved = 2,            // If the exchange is aborted, the failure affects this rank's step.
    joined = 4,              // The rank has run out of data, and is in `join`.
    idle = 8,                // The rank has run no backward pass in this step.
    stepped = 16,            // The rank has data, and wrote its parameters since the last exchange.
    not_stepped = 32,        // The rank has data, and did not write them.
    wants_drift_check = 64,  // The rank asks for a comparison of the parameters.
    has_two_counts = 128,    // The rank's two counts of passes differ; see `PassCount`.
    not_due = 256,           // The rank is here although neither count has reached a full step.
    buffers_changed = 512,   // The rank's module has other buffers than the ranks last compared.
  };
  enum GradientFlag : std::uint8_t {
    used = 1,      // The gradient is defined.
    late = 2,      // Autograd added to it after it was sent.
    dense = 4,     // It is sent as a sparse tensor, but is a dense one.
    altered = 8,   // It includes an earlier sum that the application has changed in place.
    carried = 16,  // It includes the last exchange's result.
  };

  ExchangeStatus(int ranks, std::size_t gradients) : ranks_(ranks), flags_(ranks + gradients) {}

  void set(RankFlag flag, int rank) { flags_[rank] |= flag; }
  void set(GradientFlag flag, std::size_t index) { flags_[ranks_ + index] |= flag; }
  [[nodiscard]] bool has(RankFlag flag, int rank) const { return (flags_[rank] & flag) != 0; }
  [[nodiscard]] bool has(GradientFlag flag, std::size_t index) const {
    return (flags_[ranks_ + index] & flag) != 0;
  }

  [[nodiscard]] bool any(RankFlag flag) const {
    return std::any_of(flags_.begin(), flags_.begin() + ranks_,
                       [&](std::uint16_t flags) { return (flags & flag) != 0; });
  }

  // Whether some ranks have `flag` and some do not, leaving out those that have `exempt`. In a
  // status that was not merged, only this rank has any flags, so the answer is false.
  [[nodiscard]] bool differs_among_ranks(RankFlag flag, RankFlag exempt) const {
    std::array<bool, 2> seen{};
    for (int rank = 0; rank < ranks_; ++rank) {
      if (flags_[rank] != 0 && !has(exempt, rank)) seen[has(flag, rank) ? 1 : 0] = true;
    }
    return seen[0] && seen[1];
  }

  [[nodiscard]] std::optional<int> first_without(RankFlag flag) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!has(flag, rank)) return rank;
    }
    return std::nullopt;
  }

  [[nodiscard]] int count_without(RankFlag flag) const {
    return static_cast<int>(
        std::count_if(flags_.begin(), flags_.begin() + ranks_,
                      [&](std::uint16_t flags) { return (flags & flag) == 0; }));
  }

  // Whether this rank has nothing to report. If that is so on all ranks, and all or none have
  // stepped, the status need not be merged.
  [[nodiscard]] bool is_usual() const {
    return !any(aborted) && !any(joined) && !any(idle) && !any(wants_drift_check) &&
           !any(has_two_counts) && !any(buffers_changed) &&
           std::all_of(flags_.begin() + ranks_, flags_.end(),
                       [](std::uint16_t flags) { return (flags & ~carried) == used; });
  }

  [[nodiscard]] Buffer buffer() { return flags_; }

 private:
  int ranks_;
  std::vector<std::uint16_t> flags_;
};

}  // namespace cohort::detail
