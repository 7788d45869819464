#include "cohort/grid.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/detail/replicas.hpp"
#include "os/text.hpp"

namespace cohort {
namespace {

// The axes' sizes, with the one of -1 filled in.
std::vector<int> sizes_of_axes(const std::vector<GridAxis>& axes, int ranks,
                               const std::string& text) {
  const Error no_fit(
      fmt::format("RankGrid: the axes {{{}}} do not fit {} ranks; their sizes must "
                  "multiply to that, and one at most may be -1",
                  text, ranks));
  int rest = ranks;
  for (const GridAxis& axis : axes) {
    if (std::ranges::count(axes, axis.name, &GridAxis::name) != 1)
      throw Error("RankGrid: two axes are named " + detail::quote(axis.name));
    if (axis.size == -1) continue;
    if (axis.size < 1 || rest % axis.size != 0) throw Error(no_fit);
    rest /= axis.size;
  }
  const auto open_axes = std::ranges::count(axes, -1, &GridAxis::size);
  if (open_axes > 1 || (open_axes == 0 && rest != 1)) throw Error(no_fit);
  std::vector<int> sizes;
  sizes.reserve(axes.size());
  for (const GridAxis& axis : axes) sizes.push_back(axis.size == -1 ? rest : axis.size);
  return sizes;
}

}  // namespace

RankGrid::RankGrid(const std::vector<GridAxis>& axes, const Communicator& comm,
                   const CallOptions& options) {
  std::vector<std::string> items;
  items.reserve(axes.size());
  for (const GridAxis& axis : axes)
    items.push_back(fmt::format("{} = {}", detail::quote(axis.name), axis.size));
  detail::require_agreement(comm, "RankGrid", items, options);
  const std::vector<int> sizes =
      sizes_of_axes(axes, comm.get_world_size(), detail::join(items, ", "));
  int stride = comm.get_world_size();
  for (std::size_t index = 0; index < axes.size(); ++index) {
    stride /= sizes[index];
    const int coordinate = comm.get_rank() / stride % sizes[index];
    const int first_member = comm.get_rank() - (coordinate * stride);
    groups_.emplace_back(axes[index].name, *comm.split(first_member, coordinate, options));
    groups_.back().second.set_name(axes[index].name);
  }
}

const Communicator& RankGrid::operator[](std::string_view name) const {
  std::vector<std::string> names;
  for (const auto& [axis, group] : groups_) {
    if (axis == name) return group;
    names.push_back(detail::quote(axis));
  }
  throw Error(fmt::format("the grid has no axis {}, only {}", detail::quote(name),
                          detail::join(names, ", ")));
}

}  // namespace cohort
