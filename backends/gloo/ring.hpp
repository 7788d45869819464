// The collectives that pass blocks around a ring of the ranks, a segment at a time.
//
// To be reduced, a block starts at the rank after its owner, and each rank adds its part until the
// block reaches the owner. To be gathered, it starts at its owner and visits every other rank.
// Either way it crosses one link fewer than there are ranks, which is the least possible. If one
// rank owns everything, the ring is a pipeline to or from that rank: a reduce or a broadcast.
#pragma once

#include <memory>

#include "backends/gloo/blocks.hpp"
#include "backends/gloo/mesh.hpp"

namespace cohort::gloo_backend {

/// All methods are collective. The arithmetic is cohort's, since Gloo has no bfloat16 or bitwise
/// operators, and its float16 is faulty.
class Ring {
 public:
  Ring(const Host& host, Mesh& mesh) : host_(host), mesh_(mesh) {}

  /// `out` gets the reduction of this rank's block of `in`, and may be that block.
  void reduce_scatter(const Blocks& blocks, const ConstBuffer& in, const Buffer& out, Op op);
  /// `out` gets every rank's `in`, which may be that rank's block of `out`.
  void all_gather(const Blocks& blocks, const ConstBuffer& in, const Buffer& out);
  /// Both of the above, in one pipeline. `out` may be `in`.
  void all_reduce(const ConstBuffer& in, const Buffer& out, Op op);

 private:
  class Pass;

  Host host_;
  Mesh& mesh_;
  std::unique_ptr<std::byte[]> scratch_;  ///< For partial results; at most 5 MiB.
  std::size_t scratch_bytes_ = 0;
};

}  // namespace cohort::gloo_backend
