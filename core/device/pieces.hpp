// Cuts a call into pieces that fit a staging buffer.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "call/request.hpp"
#include "host/wire.hpp"

namespace cohort::detail {

/// Piece i is the same operation on the i-th stretch of every block, packed without gaps. The
/// stretches depend only on what all ranks agree on.
class Pieces {
 public:
  /// `whole.block` must be the same on all ranks.
  Pieces(const Request& whole, int ranks)
      : whole_(whole),
        in_blocks_(splits_input(whole.operation) ? ranks : 1),
        out_blocks_(splits_output(whole.operation) ? ranks : 1),
        in_place_(!splits_input(whole.operation) && !splits_output(whole.operation)),
        length_(piece_limit / size_of(whole.in.type()) /
                (in_place_ ? 1 : in_blocks_ + out_blocks_)) {
    // The output follows the input, and should be as well aligned.
    if (length_ > 256) length_ -= length_ % 256;
  }

  /// At least one, so that an empty call is still made.
  [[nodiscard]] std::size_t count() const {
    return std::max<std::size_t>((whole_.block + length_ - 1) / length_, 1);
  }

  /// Calls `fn(part of the caller's input, its offset in the staging buffer in bytes)`.
  template <class Fn>
  std::size_t for_each_input(std::size_t piece, const Fn& fn) const {
    return for_each(whole_.in, whole_.in_counts, in_blocks_, piece, 0, fn);
  }

  template <class Fn>
  std::size_t for_each_output(std::size_t piece, const Fn& fn) const {
    return for_each(whole_.out, whole_.out_counts, out_blocks_, piece, output_offset(), fn);
  }

  /// The piece as a call on a staging buffer. It keeps the whole call's signature. Its counts are
  /// valid until this thread asks for another piece of the same kind.
  [[nodiscard]] Request request(std::size_t piece, void* staged, Device where) const {
    // A piece on the host can itself be staged to a GPU.
    thread_local std::array<std::vector<std::size_t>, 4> counts;
    const std::size_t kind = where.kind == Device::Kind::cpu ? 0 : 2;
    const auto nothing = [](ConstBuffer /*part*/, std::size_t /*offset*/) {};
    const DataType type = whole_.in.type();
    Request part = whole_;
    part.purpose = Purpose::plain;
    part.list = {};
    part.in = {staged, for_each_input(piece, nothing), type, where};
    part.out = {static_cast<std::byte*>(staged) + output_offset(), for_each_output(piece, nothing),
                type, where};
    part.in_counts = cut(whole_.in_counts, piece, counts[kind]);
    part.out_counts = cut(whole_.out_counts, piece, counts[kind + 1]);
    part.block = cut(whole_.block, piece);
    return part;
  }

 private:
  static bool splits_input(Operation operation) {
    using enum Operation;
    return operation == scatter || operation == scatter_v || operation == reduce_scatter ||
           operation == reduce_scatter_v || operation == all_to_all || operation == all_to_all_v;
  }

  static bool splits_output(Operation operation) {
    using enum Operation;
    return operation == gather || operation == gather_v || operation == all_gather ||
           operation == all_gather_v || operation == all_to_all || operation == all_to_all_v;
  }

  [[nodiscard]] std::size_t output_offset() const {
    return in_place_ ? 0 : length_ * in_blocks_ * size_of(whole_.in.type());
  }

  [[nodiscard]] std::size_t cut(std::size_t count, std::size_t piece) const {
    return std::min(length_, count - std::min(count, piece * length_));
  }

  Counts cut(Counts counts, std::size_t piece, std::vector<std::size_t>& result) const {
    result.clear();
    for (const std::size_t count : counts) result.push_back(cut(count, piece));
    return result;
  }

  // Returns the number of elements.
  template <class View, class Fn>
  std::size_t for_each(View buffer, Counts counts, std::size_t blocks, std::size_t piece,
                       std::size_t offset, const Fn& fn) const {
    std::size_t packed = 0;
    const auto take = [&](View part) {
      if (part.count() != 0) fn(part, offset + (packed * size_of(part.type())));
      packed += part.count();
    };
    // A list counts as one block.
    std::size_t skipped = piece * length_;
    for (const Buffer& member : whole_.list) {
      take(clip(member, skipped, length_ - packed));
      skipped -= std::min(skipped, member.count());
    }
    for (std::size_t i = 0, first = 0; i < blocks && buffer.count() != 0; ++i) {
      const std::size_t count = counts.empty() ? buffer.count() / blocks : counts[i];
      take(
          clip(buffer.slice(std::exchange(first, first + count), count), piece * length_, length_));
    }
    return packed;
  }

  const Request& whole_;
  std::size_t in_blocks_;
  std::size_t out_blocks_;
  bool in_place_;
  std::size_t length_;  // The elements that a piece takes from each block.
};

}  // namespace cohort::detail
