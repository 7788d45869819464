// A call's buffers as bytes, which are cut into parts without running past their end.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cohort/buffer.hpp"

namespace cohort::shm {

template <class Byte>
struct ByteRange {
  Byte* data;
  std::size_t size;

  /// The `count` bytes from `first` on, cut off at the end of the range.
  [[nodiscard]] ByteRange part(std::size_t first, std::size_t count) const {
    first = std::min(first, size);
    return {data + first, std::min(count, size - first)};
  }
};

using Bytes = ByteRange<std::byte>;
using ConstBytes = ByteRange<const std::byte>;

inline ConstBytes bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.size_bytes()};
}
inline Bytes bytes_of(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.size_bytes()};
}

}  // namespace cohort::shm
