// What a backend instance can do natively, and how the ranks find what all of them can do.
#pragma once

#include <algorithm>
#include <bit>
#include <iterator>

#include "call/packing.hpp"
#include "call/traits.hpp"
#include "cohort/plugin.h"
#include "cohort/types.hpp"

namespace cohort::detail {

/// The most bytes that are staged to or from a GPU at once.
inline constexpr std::size_t staging_chunk_bytes = 4 << 20;

struct Capabilities : cohort_capabilities {
  /// Takes the place of the 0 by which a plugin says that it has no limit.
  static constexpr std::uint64_t no_limit = std::uint64_t{1} << 62U;

  /// A bit of `flags` that only core sets: a call costs as much as moving 64 KiB or more.
  static constexpr std::uint32_t slow_calls = 1U << 29U;

  /// What every backend must be able to do.
  static Capabilities mandatory() {
    Capabilities least{};
    least.size = sizeof(cohort_capabilities);
    least.operations = 1U << COHORT_BARRIER | 1U << COHORT_ALL_REDUCE | 1U << COHORT_ALL_GATHER;
    least.reductions[COHORT_FLOAT32] = 1U << COHORT_SUM;
    return least;
  }

  /// Brings what a plugin has reported into the ranges that core relies on. With `only_mandatory`,
  /// as under the setting force_fallbacks, it drops all that core can derive.
  void normalise(bool only_mandatory) {
    constexpr std::uint64_t eager_limit = 1 << 20;
    const Capabilities least = mandatory();
    operations |= least.operations;
    if (only_mandatory) {
      operations &= least.operations | 1U << COHORT_SEND | 1U << COHORT_RECV;
      flags &= ~COHORT_CHECKS_SIGNATURES;
      for (std::size_t type = 0; type < std::size(reductions); ++type) {
        reductions[type] &= least.reductions[type];
      }
    }
    if (max_bytes == 0) max_bytes = no_limit;
    if (reduce_piece_bytes == 0) reduce_piece_bytes = no_limit;
    reduce_piece_bytes = std::min(std::max<std::uint64_t>(reduce_piece_bytes, 8), max_bytes);
    eager_bytes = std::min({eager_bytes, eager_limit, max_bytes / 2});
    // A plugin sets `eager_bytes` to what is worth sending along to save one more call.
    if (eager_bytes >= (64U << 10U) || has(COHORT_STREAM_ORDERED)) flags |= slow_calls;
  }

  /// Keeps only what another rank can do too.
  void intersect(const Capabilities& other) {
    // COHORT_CLOSES_TOGETHER is a demand, which holds if any rank makes it.
    flags = (flags & other.flags) | ((flags | other.flags) & COHORT_CLOSES_TOGETHER);
    operations &= other.operations;
    for (std::size_t type = 0; type < std::size(reductions); ++type) {
      reductions[type] &= other.reductions[type];
    }
    max_bytes = std::min(max_bytes, other.max_bytes);
    reduce_piece_bytes = std::min(reduce_piece_bytes, other.reduce_piece_bytes);
    eager_bytes = std::min(eager_bytes, other.eager_bytes);
  }

  [[nodiscard]] bool has(cohort_capability_flag flag) const { return (flags & flag) != 0; }
  [[nodiscard]] bool has(cohort_operation operation) const {
    return (operations >> static_cast<unsigned>(operation) & 1U) != 0;
  }
  [[nodiscard]] bool has(Operation operation) const {
    return has(static_cast<cohort_operation>(operation));
  }
  [[nodiscard]] bool reduces(DataType type, Op op) const {
    return (reductions[static_cast<int>(type)] >> static_cast<unsigned>(op) & 1U) != 0;
  }

  /// What `Communicator::support` answers.
  [[nodiscard]] Support support(Operation operation) const {
    if (traits_of(operation).is_collective)
      return has(operation) ? Support::native : Support::derived;
    if (!has(Operation::send) || !has(Operation::recv)) return Support::unsupported;
    return operation == Operation::send_recv ? Support::derived : Support::native;
  }

  [[nodiscard]] Support support(DataType type, Op op) const {
    if (why_irreducible(type, op) != nullptr) return Support::unsupported;
    const auto [backend_type, backend_op] = backend_reduction(type, op);
    return reduces(backend_type, backend_op) ? Support::native : Support::derived;
  }

  [[nodiscard]] PackLimits pack_limits() const {
    return (flags & slow_calls) != 0 ? PackLimits::for_slow_calls() : PackLimits{};
  }

  /// Sends and receives go in chunks of this size, so that an end that is staged through a GPU
  /// matches one that is not.
  [[nodiscard]] std::size_t transfer_chunk_bytes() const {
    return std::bit_floor(std::min<std::size_t>(staging_chunk_bytes, max_bytes));
  }
};

}  // namespace cohort::detail
