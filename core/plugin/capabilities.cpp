#include "plugin/capabilities.hpp"

#include <iterator>

#include "call/traits.hpp"

namespace cohort::detail {

Capabilities Capabilities::mandatory() {
  Capabilities least{};
  least.size = sizeof(cohort_capabilities);
  least.operations = 1U << COHORT_BARRIER | 1U << COHORT_ALL_REDUCE | 1U << COHORT_ALL_GATHER;
  least.reductions[COHORT_FLOAT32] = 1U << COHORT_SUM;
  return least;
}

void Capabilities::normalise(bool only_mandatory) {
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
  if (eager_bytes >= (64U << 10U)) flags |= slow_calls;
}

void Capabilities::intersect(const Capabilities& other) {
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

Support Capabilities::support(Operation operation) const {
  if (traits_of(operation).is_collective)
    return has(operation) ? Support::native : Support::derived;
  if (!has(Operation::send) || !has(Operation::recv))
    return has(COHORT_STREAM_ORDERED) ? Support::derived : Support::unsupported;
  const bool advances_both = takes_batches() || polls_transfers();
  return operation == Operation::send_recv && !advances_both ? Support::derived : Support::native;
}

Support Capabilities::support(DataType type, Op op) const {
  if (why_irreducible(type, op) != nullptr) return Support::unsupported;
  const auto [backend_type, backend_op] = backend_reduction(type, op);
  return reduces(backend_type, backend_op) ? Support::native : Support::derived;
}

}  // namespace cohort::detail
