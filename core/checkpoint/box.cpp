#include "checkpoint/box.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace cohort::detail {
namespace {

bool boxes_meet(const Box& a, const Box& b) {
  for (std::size_t dim = 0; dim < a.shape.size(); ++dim) {
    if (std::max(a.offsets[dim], b.offsets[dim]) >= std::min(a.end(dim), b.end(dim))) return false;
  }
  return true;
}

std::size_t most_cut_dimension(const std::vector<Box>& boxes) {
  std::vector<std::size_t> cuts;
  for (std::size_t dim = 0; dim < boxes.front().shape.size(); ++dim) {
    std::set<std::size_t> starts;
    for (const Box& box : boxes) starts.insert(box.offsets[dim]);
    cuts.push_back(starts.size());
  }
  return std::ranges::max_element(cuts) - cuts.begin();
}

std::size_t covered_in(const Box& region, const std::vector<Box>& boxes) {
  std::size_t covered = 0;
  for (const Box& box : boxes) {
    if (const auto common = intersect(box, region)) covered += common->volume();
  }
  return covered;
}

}  // namespace

bool is_within_limits(const Lengths& shape) {
  std::size_t room = element_limit;
  for (const std::size_t length : shape) {
    if (length > room) return false;
    room /= std::max<std::size_t>(length, 1);
  }
  return shape.size() <= dimension_limit;
}

std::size_t volume_of(const Lengths& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

std::string name_lengths(const Lengths& lengths) {
  return fmt::format("[{}]", fmt::join(lengths, ", "));
}

bool Box::lies_within(const Lengths& whole) const {
  if (shape.size() != whole.size() || offsets.size() != whole.size()) return false;
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    if (shape[dim] > whole[dim] || offsets[dim] > whole[dim] - shape[dim]) return false;
  }
  return true;
}

std::string Box::name() const {
  std::string text;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    text += fmt::format("{}{}:{}", dim == 0 ? "" : ", ", offsets[dim], end(dim));
  }
  return '[' + text + ']';
}

std::optional<Box> intersect(const Box& a, const Box& b) {
  if (!boxes_meet(a, b)) return std::nullopt;
  Box common = a;
  for (std::size_t dim = 0; dim < a.shape.size(); ++dim) {
    common.offsets[dim] = std::max(a.offsets[dim], b.offsets[dim]);
    common.shape[dim] = std::min(a.end(dim), b.end(dim)) - common.offsets[dim];
  }
  return common;
}

std::optional<std::pair<std::size_t, std::size_t>> find_overlap(const std::vector<Box>& boxes) {
  if (boxes.size() < 2) return std::nullopt;
  if (boxes.front().shape.empty()) return std::pair<std::size_t, std::size_t>(0, 1);
  // A sweep along one dimension compares only the boxes that meet in it.
  const std::size_t dim = most_cut_dimension(boxes);
  std::vector<std::size_t> order(boxes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::size_t index) { return std::pair(boxes[index].offsets[dim], index); });
  for (auto first = order.begin(); first != order.end(); ++first) {
    const Box& box = boxes[*first];
    for (auto other = first + 1; other != order.end(); ++other) {
      if (boxes[*other].offsets[dim] >= box.end(dim)) break;
      if (boxes_meet(box, boxes[*other])) return std::pair(*first, *other);
    }
  }
  return std::nullopt;
}

std::optional<Box> find_gap(const std::vector<Box>& boxes, const Lengths& whole) {
  Box gap = Box::of(whole);
  if (covered_in(gap, boxes) == gap.volume()) return std::nullopt;
  // The region is split at a side of a box that reaches into it, and the half that lacks elements
  // is kept, until no box reaches into it.
  for (const Box& box : boxes) {
    for (std::size_t dim = 0; dim < whole.size(); ++dim) {
      for (const std::size_t side : {box.offsets[dim], box.end(dim)}) {
        if (!boxes_meet(box, gap) || side <= gap.offsets[dim] || side >= gap.end(dim)) continue;
        Box lower = gap;
        lower.shape[dim] = side - gap.offsets[dim];
        gap.shape[dim] -= lower.shape[dim];
        gap.offsets[dim] = side;
        if (covered_in(lower, boxes) < lower.volume()) gap = lower;
      }
    }
  }
  return gap;
}

void for_each_chunk(const Box& box, std::size_t most,
                    const std::function<void(const Box&)>& visit) {
  const std::size_t volume = box.volume();
  if (volume == 0) return;
  if (volume <= most) return visit(box);
  const std::size_t dim =
      std::ranges::find_if(box.shape, [](std::size_t length) { return length > 1; }) -
      box.shape.begin();
  const std::size_t rows = std::max<std::size_t>(1, most / (volume / box.shape[dim]));
  Box part = box;
  for (; part.offsets[dim] < box.end(dim); part.offsets[dim] += rows) {
    part.shape[dim] = std::min(rows, box.end(dim) - part.offsets[dim]);
    for_each_chunk(part, most, visit);
  }
}

}  // namespace cohort::detail
