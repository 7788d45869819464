#include "scope/rail_chunk.hpp"

#include <numeric>

namespace cohort::detail {

RailChunk::RailChunk(HierarchyParts& parts, const BlockChunks& chunks, std::size_t index,
                     Scratch& scratch, DataType type)
    : parts_(parts),
      counts_(parts.topology().size()),
      offsets_(counts_.size()),
      carried_counts_(parts.topology().local_size),
      local_counts_(parts.by_node().size()) {
  for (int rank = 0; rank < parts.topology().size(); ++rank)
    counts_[rank] = chunks.count(index, rank);
  whole_ = scratch.get(std::reduce(counts_.begin(), counts_.end()), type);
  carried_ = local_ = whole_.slice(0, 0);
  rails_ = parts.rails_for(whole_.size_bytes());

  std::size_t end = 0;
  for (int rail = 0; rail < rails_; ++rail) {
    const bool is_carrier = rail == parts.topology().local_rank;
    const std::size_t rail_start = end;
    for (int node = 0; node < parts.topology().node_count; ++node) {
      const std::vector<int>& ranks = parts.by_node()[node];
      const std::size_t node_start = end;
      for (std::size_t local_rank = rail; local_rank < ranks.size(); local_rank += rails_) {
        offsets_[ranks[local_rank]] = end;
        end += counts_[ranks[local_rank]];
      }
      if (!is_carrier) continue;
      local_counts_[node] = end - node_start;
      if (node == parts.own_node()) local_ = whole_.slice(node_start, end - node_start);
    }
    carried_counts_[rail] = end - rail_start;
    if (is_carrier) carried_ = whole_.slice(rail_start, end - rail_start);
  }
}

Buffer RailChunk::piece_of(int rank) const { return whole_.slice(offsets_[rank], counts_[rank]); }

// Calls `move(carrier, counts)` for each rail that serves more of this node's ranks than its
// carrier. `counts` has the sizes of those ranks' pieces, and 0 for the node's other ranks.
template <class Move>
void RailChunk::for_each_shared_rail(const Move& move) const {
  const std::vector<int>& ranks = parts_.by_node()[parts_.own_node()];
  const int size = parts_.topology().local_size;
  for (int rail = 0; rail < std::min(rails_, size - rails_); ++rail) {
    std::vector<std::size_t> counts(size);
    for (int local_rank = rail; local_rank < size; local_rank += rails_)
      counts[local_rank] = counts_[ranks[local_rank]];
    move(rail, Counts(counts));
  }
}

void RailChunk::gather_to_carriers(const Call& cause, const ConstBuffer& own_piece) const {
  const int local_rank = parts_.topology().local_rank;
  const bool is_carrier = local_rank < rails_;
  // A carrier's own piece comes first in `local`, and the gather finds it in place.
  if (is_carrier) copy(own_piece, local_);
  const ConstBuffer source = is_carrier ? local_ : own_piece;
  for_each_shared_rail([&](int carrier, Counts counts) {
    parts_.node().run(cause, {Operation::gather_v,
                              {},
                              source.slice(0, counts[local_rank]),
                              local_,
                              {},
                              carrier,
                              {},
                              counts});
  });
}

void RailChunk::scatter_from_carriers(const Call& cause, const Buffer& own_piece) const {
  const int local_rank = parts_.topology().local_rank;
  const bool is_carrier = local_rank < rails_;
  const Buffer destination = is_carrier ? local_ : own_piece;
  for_each_shared_rail([&](int carrier, Counts counts) {
    parts_.node().run(cause, {Operation::scatter_v,
                              {},
                              local_,
                              destination.slice(0, counts[local_rank]),
                              {},
                              carrier,
                              counts});
  });
  if (is_carrier) copy(local_.slice(0, own_piece.count()), own_piece);
}

BlockChunks rail_chunks_of(const Call& call, const std::uint64_t* counts, int ranks) {
  return BlockChunks::with_chunk_limit(
      block_counts({counts, counts != nullptr ? std::size_t(ranks) : 0}, call.block_count(), ranks),
      scratch_limit / size_of(call.input().type()));
}

}  // namespace cohort::detail
