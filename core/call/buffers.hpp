// Small helpers for slicing and copying buffers.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>

#include "cohort/buffer.hpp"

namespace cohort::detail {

/// The most bytes in any `Scratch`, whatever the size of the call.
inline constexpr std::size_t scratch_limit = 2 << 20;

/// Host memory that grows on demand and is then reused.
class Scratch {
 public:
  /// The contents are undefined, and the result of an earlier call is no longer valid.
  Buffer get(std::size_t count, DataType type = DataType::byte) {
    const std::size_t bytes = count * size_of(type);
    if (bytes > capacity_) {
      capacity_ = std::bit_ceil(bytes);
      memory_ = std::make_unique_for_overwrite<std::byte[]>(capacity_);
    }
    return {memory_.get(), count, type};
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::size_t capacity_ = 0;
};

/// The same memory, as elements of another type.
template <class View>
View view_as(const View& buffer, DataType type) {
  return {buffer.data(), buffer.size_bytes() >> std::countr_zero(size_of(type)), type,
          buffer.device()};
}

template <class View>
View as_bytes(const View& buffer) {
  return view_as(buffer, DataType::byte);
}

/// The part of `buffer` that lies within `count` elements from `first`, which may be none.
template <class View>
View clip(const View& buffer, std::size_t first, std::size_t count) {
  first = std::min(first, buffer.count());
  return buffer.slice(first, std::min(count, buffer.count() - first));
}

/// Copies all of `from` to the start of `to`, unless it is there already. Both are host memory.
inline void copy(const ConstBuffer& from, const Buffer& to) {
  if (from.count() != 0 && from.data() != to.data()) {
    std::memcpy(to.data(), from.data(), from.size_bytes());
  }
}

}  // namespace cohort::detail
