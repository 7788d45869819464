// The one table of what kind of operation each `Operation` is.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "cohort/types.hpp"

namespace cohort::detail {

struct OperationTraits {
  enum class Root : std::uint8_t {
    none,
    source,       ///< Only the root has an input.
    destination,  ///< Only the root has an output.
  };

  bool is_collective = true;  ///< Otherwise it is a transfer between two ranks.
  bool reduces = false;
  Root root = Root::none;
  bool splits_input = false;   ///< The input has one block for each rank.
  bool splits_output = false;  ///< The output has one block from each rank.
  bool is_uneven = false;      ///< The sizes of the blocks are given as counts.
};

inline constexpr auto operation_traits = [] {
  using enum OperationTraits::Root;
  std::array<OperationTraits, COHORT_SEND_RECV + 1> table;
  const auto uneven = [](OperationTraits traits) {
    traits.is_uneven = true;
    return traits;
  };
  table[COHORT_BARRIER] = {};
  table[COHORT_ALL_REDUCE] = {.reduces = true};
  table[COHORT_ALL_GATHER] = {.splits_output = true};
  table[COHORT_BROADCAST] = {.root = source};
  table[COHORT_REDUCE] = {.reduces = true, .root = destination};
  table[COHORT_GATHER] = {.root = destination, .splits_output = true};
  table[COHORT_SCATTER] = {.root = source, .splits_input = true};
  table[COHORT_REDUCE_SCATTER] = {.reduces = true, .splits_input = true};
  table[COHORT_ALL_TO_ALL] = {.splits_input = true, .splits_output = true};
  table[COHORT_ALL_GATHER_V] = uneven(table[COHORT_ALL_GATHER]);
  table[COHORT_GATHER_V] = uneven(table[COHORT_GATHER]);
  table[COHORT_SCATTER_V] = uneven(table[COHORT_SCATTER]);
  table[COHORT_REDUCE_SCATTER_V] = uneven(table[COHORT_REDUCE_SCATTER]);
  table[COHORT_ALL_TO_ALL_V] = uneven(table[COHORT_ALL_TO_ALL]);
  table[COHORT_SEND] = table[COHORT_RECV] = table[COHORT_SEND_RECV] = {.is_collective = false};
  return table;
}();

constexpr const OperationTraits& traits_of(Operation operation) {
  return operation_traits[static_cast<std::size_t>(operation)];
}

/// Why elements of this type cannot be reduced with this operator, or null if they can.
constexpr const char* why_irreducible(DataType type, Op op) {
  if (type == DataType::byte) return "bytes have no arithmetic; use uint8";
  if (is_floating(type) && op >= Op::bit_and)
    return "bitwise operators need an integer type or bool";
  return nullptr;
}

/// The type and operator that a backend gets for this pair. Backends reduce bool as uint8.
constexpr std::pair<DataType, Op> backend_reduction(DataType type, Op op) {
  if (type != DataType::boolean) return {type, op};
  const bool any = op == Op::sum || op == Op::max || op == Op::bit_or;
  return {DataType::uint8, op == Op::bit_xor ? op : any ? Op::max : Op::min};
}

}  // namespace cohort::detail
