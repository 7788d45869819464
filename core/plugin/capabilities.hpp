// What a backend instance can do natively, and how the ranks find what all of them can do.
#pragma once

#include <algorithm>
#include <bit>

#include "call/packing.hpp"
#include "cohort/plugin.h"
#include "cohort/types.hpp"

namespace cohort::detail {

/// The most bytes that are staged to or from a device at once.
inline constexpr std::size_t staging_chunk_bytes = 4 << 20;

struct Capabilities : cohort_capabilities {
  /// Takes the place of the 0 by which a plugin says that it has no limit.
  static constexpr std::uint64_t no_limit = std::uint64_t{1} << 62U;

  /// A bit of `flags` that only core sets: a call costs as much as moving 64 KiB or more.
  static constexpr std::uint32_t slow_calls = 1U << 29U;

  /// Another such bit: the backend is stream-ordered, and has `submit_batch`.
  static constexpr std::uint32_t batches = 1U << 28U;

  /// Another: the backend is a host backend, and has `advance_transfer`.
  static constexpr std::uint32_t polled_transfers = 1U << 27U;

  /// What every backend must be able to do.
  static Capabilities mandatory();

  /// Brings what a plugin has reported into the ranges that core relies on. With `only_mandatory`,
  /// as under the setting force_fallbacks, it drops all that core can derive.
  void normalise(bool only_mandatory);

  /// Keeps only what another rank can do too.
  void intersect(const Capabilities& other);

  [[nodiscard]] bool has(cohort_capability_flag flag) const { return (flags & flag) != 0; }
  [[nodiscard]] bool has(cohort_operation operation) const {
    return (operations >> static_cast<unsigned>(operation) & 1U) != 0;
  }
  [[nodiscard]] bool has(Operation operation) const {
    return has(static_cast<cohort_operation>(operation));
  }
  [[nodiscard]] bool takes_batches() const { return (flags & batches) != 0; }
  [[nodiscard]] bool polls_transfers() const { return (flags & polled_transfers) != 0; }
  [[nodiscard]] bool reduces(DataType type, Op op) const {
    return (reductions[static_cast<int>(type)] >> static_cast<unsigned>(op) & 1U) != 0;
  }

  /// What `Communicator::support` answers.
  [[nodiscard]] Support support(Operation operation) const;
  [[nodiscard]] Support support(DataType type, Op op) const;

  [[nodiscard]] PackLimits pack_limits() const {
    return (flags & slow_calls) != 0 ? PackLimits::for_slow_calls() : PackLimits{};
  }

  /// Sends and receives go in chunks of this size, so that an end that is staged through a device
  /// matches one that is not.
  [[nodiscard]] std::size_t transfer_chunk_bytes() const {
    return std::bit_floor(std::min<std::size_t>(staging_chunk_bytes, max_bytes));
  }
};

}  // namespace cohort::detail
