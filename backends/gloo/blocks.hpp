// How a call cuts a buffer into one block for each rank.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::gloo_backend {

class Blocks {
 public:
  static Blocks of_input(const Call& call, int ranks) {
    return {ranks, [&](int rank) { return call.input_count(rank); }};
  }
  static Blocks of_output(const Call& call, int ranks) {
    return {ranks, [&](int rank) { return call.output_count(rank); }};
  }
  /// `count` elements, shared as evenly as they can be.
  static Blocks even(std::size_t count, int ranks) {
    return {ranks, [&](std::size_t rank) { return (count + rank) / ranks; }};
  }
  /// All `count` elements are the block of `owner`.
  static Blocks single(std::size_t count, int owner, int ranks) {
    return {ranks, [&](int rank) { return rank == owner ? count : 0; }};
  }

  [[nodiscard]] std::size_t offset(int rank) const { return offsets_[rank]; }
  [[nodiscard]] std::size_t count(int rank) const { return offsets_[rank + 1] - offsets_[rank]; }
  [[nodiscard]] std::size_t total() const { return offsets_.back(); }
  [[nodiscard]] std::size_t largest() const { return largest_; }

  template <class View>
  [[nodiscard]] View of(const View& whole, int rank) const {
    return whole.slice(offset(rank), count(rank));
  }

 private:
  template <class CountOf>
  Blocks(int ranks, const CountOf& count_of) : offsets_(ranks + 1) {
    for (int rank = 0; rank < ranks; ++rank) {
      offsets_[rank + 1] = offsets_[rank] + count_of(rank);
      largest_ = std::max(largest_, count(rank));
    }
  }

  std::vector<std::size_t> offsets_;
  std::size_t largest_ = 0;
};

/// Copies a block, unless the call is in place and it is there already.
inline void copy_block(const ConstBuffer& from, const Buffer& to) {
  if (from.count() != 0 && from.data() != to.data()) {
    std::memcpy(to.data(), from.data(), from.size_bytes());
  }
}

}  // namespace cohort::gloo_backend
