// Borrowed, flat views of the memory that operations read and write.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <iterator>
#include <span>
#include <type_traits>
#include <utility>

#include "cohort/types.hpp"

namespace cohort {
namespace detail {

template <class Range>
using Pointee = std::remove_pointer_t<decltype(std::data(std::declval<Range&>()))>;

template <class Range>
concept ReadableRange = requires(Range& range) {
  std::size(range);
  std::data(range);
} && Element<std::remove_const_t<Pointee<Range>>>;

// A range whose elements outlive the expression that names it: an lvalue, or a view such as a span.
template <class Range>
concept LastingRange =
    ReadableRange<Range> && (std::is_lvalue_reference_v<Range> ||
                             std::ranges::enable_borrowed_range<std::remove_cvref_t<Range>>);

template <class Range>
concept WritableRange = LastingRange<Range> && !std::is_const_v<Pointee<Range>>;

}  // namespace detail

/// Memory that a call reads. Any contiguous range of elements converts to it. It owns nothing, so
/// the memory must live until the call has ended. Nothing here is checked; the call that takes the
/// buffer validates it.
class ConstBuffer {
 public:
  /// No elements, for an argument that only the root uses.
  constexpr ConstBuffer() = default;

  /// `count` elements of a type known at run time.
  constexpr ConstBuffer(const void* data, std::size_t count, DataType type,
                        Device device = {}) noexcept
      : data_(data),
        count_(count),
        type_and_device_(static_cast<std::uint64_t>(type) |
                         static_cast<std::uint64_t>(device.kind) << 8U |
                         static_cast<std::uint64_t>(device.index) << 32U) {}

  /// `count` elements at `data`, which may be device memory.
  template <Element T>
  constexpr ConstBuffer(const T* data, std::size_t count, Device device = {}) noexcept
      : ConstBuffer(data, count, data_type_of<T>, device) {}

  /// The elements of a vector, array, span or string.
  template <detail::ReadableRange Range>
  constexpr ConstBuffer(const Range& range) noexcept
      : ConstBuffer(std::data(range), std::size(range)) {}

  /// The first element. It may be null if there are none.
  [[nodiscard]] constexpr const void* data() const noexcept { return data_; }
  /// The number of elements.
  [[nodiscard]] constexpr std::size_t count() const noexcept { return count_; }
  /// The size of the elements in bytes.
  [[nodiscard]] constexpr std::size_t size_bytes() const noexcept {
    return count_ * size_of(type());
  }
  /// The type of the elements.
  [[nodiscard]] constexpr DataType type() const noexcept {
    return static_cast<DataType>(type_and_device_ & 0xFFU);
  }
  /// The device whose memory holds the elements.
  [[nodiscard]] constexpr Device device() const noexcept {
    return {static_cast<Device::Kind>((type_and_device_ >> 8U) & 0xFFU),
            static_cast<int>(type_and_device_ >> 32U)};
  }

  /// `count` elements from element `first` on. The caller keeps them within this buffer.
  [[nodiscard]] ConstBuffer slice(std::size_t first, std::size_t count) const {
    return {static_cast<const std::byte*>(data_) + (first * size_of(type())), count, type(),
            device()};
  }

 private:
  const void* data_ = nullptr;
  std::size_t count_ = 0;
  // The type and the device are packed into one word. A small call copies its buffers several
  // times, and a CPU stalls when one wide load reads fields that were just stored separately.
  std::uint64_t type_and_device_ = 0;
};

/// Memory that a call writes. It owns nothing. A const range or a temporary container does not
/// convert to it.
class Buffer : public ConstBuffer {
 public:
  /// No elements, for an argument that only the root uses.
  constexpr Buffer() = default;

  /// `count` elements of a type known at run time.
  constexpr Buffer(void* data, std::size_t count, DataType type, Device device = {}) noexcept
      : ConstBuffer(data, count, type, device) {}

  /// `count` elements at `data`, which may be device memory.
  template <Element T>
    requires(!std::is_const_v<T>)
  constexpr Buffer(T* data, std::size_t count, Device device = {}) noexcept
      : ConstBuffer(data, count, device) {}

  /// The elements of a vector, array, span or string.
  template <detail::WritableRange Range>
  constexpr Buffer(Range&& range) noexcept : ConstBuffer(std::data(range), std::size(range)) {}

  /// The first element, for writing.
  [[nodiscard]] constexpr void* data() const noexcept {
    return const_cast<void*>(ConstBuffer::data());
  }

  /// `count` elements from element `first` on. The caller keeps them within this buffer.
  [[nodiscard]] Buffer slice(std::size_t first, std::size_t count) const {
    return {static_cast<std::byte*>(data()) + (first * size_of(type())), count, type(), device()};
  }
};

/// Memory that an async call reads after it has returned. It owns nothing, so a temporary container
/// does not convert to it.
class AsyncInput : public ConstBuffer {
 public:
  /// No elements, for an argument that only the root uses.
  constexpr AsyncInput() = default;

  /// A `ConstBuffer` or a `Buffer`. The caller keeps its memory alive until the operation has
  /// ended.
  template <std::derived_from<ConstBuffer> View>
  constexpr AsyncInput(const View& view) noexcept : ConstBuffer(view) {}

  /// The elements of a named container, or of a span.
  template <detail::LastingRange Range>
  constexpr AsyncInput(Range&& range) noexcept : ConstBuffer(std::data(range), std::size(range)) {}
};

/// One element count per rank, for the uneven operations, whose blocks lie in rank order without
/// gaps. It borrows the counts.
struct Counts : std::span<const std::size_t> {
  using span::span;

  /// No counts.
  constexpr Counts() noexcept = default;

  /// The counts in a span.
  constexpr Counts(std::span<const std::size_t> counts) noexcept : span(counts) {}

  /// A list that is written in the call itself, as in `all_gather_v(in, out, {1, 2})`. The list
  /// dies at the end of that statement, so do not initialise a variable of this type from one.
  constexpr Counts(std::initializer_list<std::size_t> counts) noexcept
      : span(counts.begin(), counts.size()) {}
};

}  // namespace cohort
