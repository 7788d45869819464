// One chunk of an all_gather or a reduce_scatter, laid out for its way along the rails of a backend
// such as "shm+gloo".
#pragma once

#include <vector>

#include "host/block_chunks.hpp"
#include "scope/hierarchy_parts.hpp"

namespace cohort::detail {

/// The ranks of a node are dealt out to the rails in turn, and a rank's piece travels on its rail.
/// The pieces lie in scratch memory sorted by rail, then by node, and then by rank. Whatever one
/// stage of the call moves is therefore contiguous, however the ranks are placed.
class RailChunk {
 public:
  RailChunk(HierarchyParts& parts, const BlockChunks& chunks, std::size_t index, Scratch& scratch,
            DataType type);

  [[nodiscard]] const Buffer& whole() const { return whole_; }
  [[nodiscard]] Buffer piece_of(int rank) const;

  /// The part of `whole` that this rank carries, which is empty unless it is a carrier.
  [[nodiscard]] const Buffer& carried() const { return carried_; }
  /// The size of `carried` on each rank of this node.
  [[nodiscard]] Counts carried_counts() const { return carried_counts_; }

  /// The part of `carried` that holds the pieces of this node's ranks.
  [[nodiscard]] const Buffer& local() const { return local_; }
  /// The size of `local` on each node of this rank's rail.
  [[nodiscard]] Counts local_counts() const { return local_counts_; }

  /// Collective in the node. Fills each carrier's `local` with its ranks' pieces.
  void gather_to_carriers(const Call& cause, const ConstBuffer& own_piece) const;
  /// Collective in the node. The reverse.
  void scatter_from_carriers(const Call& cause, const Buffer& own_piece) const;

 private:
  template <class Move>
  void for_each_shared_rail(const Move& move) const;

  HierarchyParts& parts_;
  std::vector<std::size_t> counts_;  // Of each rank's piece.
  std::vector<std::size_t> offsets_;
  int rails_;
  std::vector<std::size_t> carried_counts_;
  std::vector<std::size_t> local_counts_;
  Buffer whole_;
  Buffer carried_;
  Buffer local_;
};

/// The chunks of a call whose larger buffer has the blocks `counts`, or even ones if that is null.
BlockChunks rail_chunks_of(const Call& call, const std::uint64_t* counts, int ranks);

}  // namespace cohort::detail
