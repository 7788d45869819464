// The collectives that only move bytes: in the first round if they are small, natively where the
// backend can, and otherwise pairwise or through all_gather.
#pragma once

#include <vector>

#include "call/request.hpp"
#include "host/wire.hpp"

namespace cohort::detail {

class Transfers {
 public:
  explicit Transfers(Wire& wire) : wire_(wire) {}

  /// `request.block` must be the same on all ranks.
  void run(const Request& request);

 private:
  // One call as "what goes to each rank, and what comes from each", in bytes.
  struct Routes;

  void in_first_round(const Routes& routes);
  void natively(const Routes& routes);
  void pairwise(const Routes& routes);
  void through_all_gather(const Routes& routes);

  Wire& wire_;
  std::vector<std::size_t> in_counts_, in_offsets_, out_counts_, out_offsets_;
  Scratch gathered_;
};

}  // namespace cohort::detail
