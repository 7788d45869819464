// The collectives that move bytes without arithmetic: broadcast, the gathers, the scatters and
// all_to_all. They go in the eager round if they are small, natively where the backend can, and
// otherwise pairwise or through all_gather.
#pragma once

#include <vector>

#include "call/request.hpp"
#include "host/signature_check.hpp"

namespace cohort::detail {

/// The bytes that each rank may contribute to an all_gather into scratch memory.
std::size_t gather_chunk_bytes(const Transport& transport);

class DataMovement {
 public:
  DataMovement(const Transport& transport, SignatureCheck& check)
      : transport_(transport), check_(check) {}

  /// `block` is the number of elements in the largest block of any rank.
  void run(const Request& request, std::size_t block);

  void free_scratch() { gathered_ = {}; }

 private:
  struct Routes;

  void in_eager_round(const Routes& routes);
  void natively(const Routes& routes);
  void pairwise(const Routes& routes);
  void through_all_gather(const Routes& routes);

  const Transport& transport_;
  SignatureCheck& check_;
  std::vector<std::size_t> in_counts_, in_offsets_, out_counts_, out_offsets_;
  Scratch gathered_;
};

}  // namespace cohort::detail
