// Cuts a call into chunks that fit a staging buffer.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "call/buffers.hpp"
#include "call/request.hpp"
#include "cohort/detail/per_thread.hpp"
#include "plugin/capabilities.hpp"

namespace cohort::detail {

/// Chunk i is the same operation on the i-th slice of every block, packed without gaps. The slices
/// depend only on what all ranks agree on.
class Chunks {
 public:
  /// `whole.block` must be the same on all ranks.
  Chunks(const Request& whole, int ranks)
      : whole_(whole),
        in_blocks_(whole.traits().splits_input ? ranks : 1),
        out_blocks_(whole.traits().splits_output ? ranks : 1),
        in_place_(!whole.traits().splits_input && !whole.traits().splits_output),
        length_(staging_chunk_bytes / size_of(whole.in.type()) /
                (in_place_ ? 1 : in_blocks_ + out_blocks_)) {
    // The output follows the input, and should be as well aligned.
    if (length_ > 256) length_ -= length_ % 256;
  }

  /// At least one, so that an empty call is still made.
  [[nodiscard]] std::size_t count() const {
    return std::max<std::size_t>((whole_.block + length_ - 1) / length_, 1);
  }

  /// Calls `fn(part of the caller's input, its offset in the staging buffer in bytes)` for
  /// each part of a chunk. Returns the number of elements.
  template <class Fn>
  std::size_t for_each_input(std::size_t chunk, const Fn& fn) const {
    return for_each(whole_.in, whole_.in_counts, in_blocks_, chunk, 0, fn);
  }

  template <class Fn>
  std::size_t for_each_output(std::size_t chunk, const Fn& fn) const {
    return for_each(whole_.out, whole_.out_counts, out_blocks_, chunk, output_offset(), fn);
  }

  /// The chunk as a call on a staging buffer. It keeps the whole call's signature. Its counts are
  /// valid until this thread asks for another chunk.
  [[nodiscard]] Request request(std::size_t chunk, void* staged) const {
    auto& counts = per_thread<std::array<std::vector<std::size_t>, 2>, Chunks>();
    const auto nothing = [](ConstBuffer /*part*/, std::size_t /*offset*/) {};
    const DataType type = whole_.in.type();
    Request part = whole_;
    part.purpose = Purpose::plain;
    part.list = {};
    part.in = {staged, for_each_input(chunk, nothing), type};
    part.out = {static_cast<std::byte*>(staged) + output_offset(), for_each_output(chunk, nothing),
                type};
    part.in_counts = cut(whole_.in_counts, chunk, counts[0]);
    part.out_counts = cut(whole_.out_counts, chunk, counts[1]);
    part.block = cut(whole_.block, chunk);
    return part;
  }

 private:
  [[nodiscard]] std::size_t output_offset() const {
    return in_place_ ? 0 : length_ * in_blocks_ * size_of(whole_.in.type());
  }

  [[nodiscard]] std::size_t cut(std::size_t count, std::size_t chunk) const {
    return std::min(length_, count - std::min(count, chunk * length_));
  }

  Counts cut(Counts counts, std::size_t chunk, std::vector<std::size_t>& result) const {
    result.clear();
    for (const std::size_t count : counts) result.push_back(cut(count, chunk));
    return result;
  }

  template <class View, class Fn>
  std::size_t for_each(View buffer, Counts counts, std::size_t blocks, std::size_t chunk,
                       std::size_t offset, const Fn& fn) const {
    std::size_t packed = 0;
    const auto take = [&](View part) {
      if (part.count() != 0) fn(part, offset + (packed * size_of(part.type())));
      packed += part.count();
    };
    // A list counts as one block.
    std::size_t skipped = chunk * length_;
    for (const Buffer& member : whole_.list) {
      take(clip(member, skipped, length_ - packed));
      skipped -= std::min(skipped, member.count());
    }
    for (std::size_t i = 0, first = 0; i < blocks && buffer.count() != 0; ++i) {
      const std::size_t count = counts.empty() ? buffer.count() / blocks : counts[i];
      take(
          clip(buffer.slice(std::exchange(first, first + count), count), chunk * length_, length_));
    }
    return packed;
  }

  const Request& whole_;
  std::size_t in_blocks_;
  std::size_t out_blocks_;
  bool in_place_;
  std::size_t length_;  // The elements that a chunk takes from each block.
};

}  // namespace cohort::detail
