// The one policy for sending many buffers in few calls. all_reduce_list, broadcast_parameters, the
// Coordinator and GradientSync all follow it.
//
// Buffers of one kind fill a pack in their order, until the next one would overfill it. A buffer
// that would have to be copied into its pack joins one only within `PackLimits`. GradientSync's
// gradients live in their packs, the buckets, so it packs all sizes.
#pragma once

#include <map>
#include <span>
#include <utility>

#include "call/buffers.hpp"

namespace cohort::detail {

/// The limits for packs that are filled by copying. They depend on what a backend's call costs.
struct PackLimits {
  /// Copying a larger buffer into a pack and out again costs more than a call of its own.
  std::size_t largest_member = (64 << 10) - 1;
  std::size_t capacity = 512 << 10;  ///< So that a pack stays in the cache.

  /// For a backend whose every call takes tens of microseconds, as on sockets.
  static constexpr PackLimits for_slow_calls() { return {(1 << 20) - 1, scratch_limit}; }
};

/// The Coordinator gathers tensors up to this size into one all_reduce_list, which checks them once
/// and packs the small ones. A larger tensor has a call of its own, and so completes on its own.
inline constexpr std::size_t largest_fused_bytes = 1 << 20;

/// Numbers packs from 0, in the order in which they are opened. One is open for each `Kind`.
template <class Kind>
class Packer {
 public:
  /// Pack 0 holds `first_capacity` bytes, and every other one `capacity`.
  Packer(std::size_t capacity, std::size_t first_capacity)
      : capacity_(capacity), first_capacity_(first_capacity) {}

  /// The pack of the next buffer. A buffer that is larger than the capacity has a pack to itself.
  std::size_t add(const Kind& kind, std::size_t bytes) {
    // Neighbours are mostly of one kind, which spares the search.
    bool is_new = false;
    if (last_ == open_.end() || last_->first != kind)
      std::tie(last_, is_new) = open_.try_emplace(kind);
    OpenPack& pack = last_->second;
    if (is_new || pack.bytes + bytes > (pack.number == 0 ? first_capacity_ : capacity_)) {
      pack = {count_++, 0};
    }
    pack.bytes += bytes;
    return pack.number;
  }

  /// A pack that no other buffer will join.
  std::size_t add_alone() { return count_++; }

 private:
  struct OpenPack {
    std::size_t number;
    std::size_t bytes;
  };

  std::size_t capacity_;
  std::size_t first_capacity_;
  std::size_t count_ = 0;
  std::map<Kind, OpenPack> open_;
  typename std::map<Kind, OpenPack>::iterator last_ = open_.end();
};

/// Which way data moves between the buffers and a pack that is filled by copying.
enum class PackCopies { in, out, both };

/// Calls `run(Buffer)` for each pack of the small host buffers, as bytes in `scratch`, and for each
/// other buffer as it is.
template <class Run>
void for_each_pack(std::span<const Buffer> buffers, PackLimits limits, Scratch& scratch,
                   PackCopies copies, const Run& run) {
  const auto is_packed = [&](const Buffer& buffer) {
    return buffer.size_bytes() <= limits.largest_member && buffer.device() == Device{};
  };
  while (!buffers.empty()) {
    // The next stretch of the list has one pack, and the large buffers that lie among its members.
    std::size_t length = 0;
    std::size_t bytes = 0;
    for (; length < buffers.size(); ++length) {
      const std::size_t more = is_packed(buffers[length]) ? buffers[length].size_bytes() : 0;
      if (bytes + more > limits.capacity) break;
      bytes += more;
    }
    const Buffer pack = scratch.get(bytes);
    std::size_t offset = 0;
    const auto next_slice = [&](const Buffer& buffer) {
      return pack.slice(std::exchange(offset, offset + buffer.size_bytes()), buffer.size_bytes());
    };
    for (const Buffer& buffer : buffers.first(length)) {
      if (copies != PackCopies::out && is_packed(buffer)) copy(buffer, next_slice(buffer));
    }
    if (bytes != 0) run(pack);
    offset = 0;
    for (const Buffer& buffer : buffers.first(length)) {
      if (!is_packed(buffer)) {
        run(buffer);
      } else if (copies != PackCopies::in) {
        copy(next_slice(buffer), buffer);
      }
    }
    buffers = buffers.subspan(length);
  }
}

}  // namespace cohort::detail
