// Cuts a call that has one block for each rank into chunks that fit in scratch memory.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "call/buffers.hpp"

namespace cohort::detail {

/// Each chunk has a piece of every block, and the same share of each. The links between the ranks
/// are thus loaded in every chunk as they are in the whole call.
class BlockChunks {
 public:
  BlockChunks() = default;

  /// No chunk has more than `limit` elements, which must exceed the number of blocks.
  static BlockChunks with_chunk_limit(std::span<const std::size_t> counts, std::size_t limit) {
    BlockChunks chunks;
    chunks.cut_anew(counts, limit);
    return chunks;
  }

  /// The same for another call, in the memory that this object has already.
  void cut_anew(std::span<const std::size_t> counts, std::size_t limit) {
    counts_.assign(counts.begin(), counts.end());
    find_offsets();
    // Each piece is rounded up by less than one element.
    size_ = divide_up(offsets_.back() + counts.back(),
                      limit > counts.size() ? limit - counts.size() : 1);
  }

  /// No piece has more than `limit` elements.
  static BlockChunks with_piece_limit(std::vector<std::size_t> counts, std::size_t limit) {
    const std::size_t size = divide_up(std::ranges::max(counts), limit);
    return {std::move(counts), size};
  }

  /// The number of chunks.
  [[nodiscard]] std::size_t size() const { return size_; }

  /// The number of elements in a chunk's piece of a block.
  [[nodiscard]] std::size_t count(std::size_t chunk, int block) const {
    return start(chunk + 1, block) - start(chunk, block);
  }
  /// That piece, in a buffer that holds all blocks.
  template <class View>
  [[nodiscard]] View in_whole(const View& whole, std::size_t chunk, int block) const {
    return whole.slice(offsets_[block] + start(chunk, block), count(chunk, block));
  }
  /// That piece, in a buffer that holds only this block.
  template <class View>
  [[nodiscard]] View in_block(const View& buffer, std::size_t chunk, int block) const {
    return buffer.slice(start(chunk, block), count(chunk, block));
  }

 private:
  BlockChunks(std::vector<std::size_t> counts, std::size_t size)
      : counts_(std::move(counts)), size_(size) {
    find_offsets();
  }

  void find_offsets() {
    offsets_.resize(counts_.size());
    std::exclusive_scan(counts_.begin(), counts_.end(), offsets_.begin(), std::size_t{0});
  }

  static std::size_t divide_up(std::size_t count, std::size_t divisor) {
    return (count + divisor - 1) / divisor;
  }
  [[nodiscard]] std::size_t start(std::size_t chunk, int block) const {
    return std::min(chunk * divide_up(counts_[block], size_), counts_[block]);
  }

  std::vector<std::size_t> counts_;
  std::vector<std::size_t> offsets_;
  std::size_t size_ = 0;
};

/// The size of each rank's block: `counts` for an uneven call, and otherwise `block` for all.
inline std::vector<std::size_t> block_counts(std::span<const std::size_t> counts, std::size_t block,
                                             int ranks) {
  return counts.empty() ? std::vector(ranks, block) : std::vector(counts.begin(), counts.end());
}

}  // namespace cohort::detail
