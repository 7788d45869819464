// The geometry of rectangular pieces of a tensor.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace cohort::detail {

/// One number for each dimension of a tensor. A scalar has none.
using Lengths = std::vector<std::size_t>;

inline constexpr std::size_t dimension_limit = 64;
/// The most elements in a tensor, and so in a dimension. A count of their bits cannot overflow.
inline constexpr std::size_t element_limit = std::size_t{1} << 56U;

/// Whether a tensor of this shape is within the two limits.
bool is_within_limits(const Lengths& shape);

/// The number of elements of a shape that is within the limits.
std::size_t volume_of(const Lengths& shape);

/// "[2, 3]"
std::string name_lengths(const Lengths& lengths);

/// A rectangular piece. Functions of several boxes take those with equally many dimensions.
struct Box {
  Lengths offsets;
  Lengths shape;

  /// All of a tensor.
  static Box of(const Lengths& whole) { return {Lengths(whole.size()), whole}; }

  [[nodiscard]] std::size_t end(std::size_t dim) const { return offsets[dim] + shape[dim]; }
  [[nodiscard]] std::size_t volume() const { return volume_of(shape); }
  /// Also checks the number of dimensions.
  [[nodiscard]] bool lies_within(const Lengths& whole) const;
  /// "[0:2, 3:6]"
  [[nodiscard]] std::string name() const;

  friend bool operator==(const Box&, const Box&) = default;
};

/// The common part, unless it has no elements.
std::optional<Box> intersect(const Box& a, const Box& b);

/// The indices of two boxes that share an element, if there are such.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(const std::vector<Box>& boxes);

/// A part of `whole` that no box covers, if there is one. The boxes lie within it, and do not
/// overlap.
std::optional<Box> find_gap(const std::vector<Box>& boxes, const Lengths& whole);

/// Cuts a box into chunks of at most `most` elements, which follow each other in row-major order.
void for_each_chunk(const Box& box, std::size_t most, const std::function<void(const Box&)>& visit);

}  // namespace cohort::detail
