// Derives the reductions from COHORT_EXCHANGE, with close to the least traffic.
//
// Each element has one rank as its owner. The other ranks send it their inputs unchanged, and it
// combines all of them at once and passes the result to those that need it. No partial result
// travels, so a float16 average neither overflows nor needs a wider type on the way.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "call/request.hpp"
#include "host/block_chunks.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

class OwnerReduction {
 public:
  /// Fills `result` from one operand for each rank, in rank order. It may be one of them.
  using Combine = std::function<void(std::span<const void* const> operands, const Buffer& result)>;

  explicit OwnerReduction(const Transport& transport) : transport_(transport) {}

  /// Runs an all_reduce, a reduce or either reduce_scatter, whose signatures have been compared.
  /// `combine` takes the place of the request's reduction.
  void run(const Request& request, std::int64_t timeout_ns, const Combine& combine);

  void free_scratch() { received_ = {}; }

 private:
  template <class To, class From>
  void exchange_with_all(std::int64_t timeout_ns, const To& to, const From& from) const;

  const Transport& transport_;
  Scratch received_;
  std::vector<const void*> operands_;
};

}  // namespace cohort::detail
