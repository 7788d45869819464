#include "group/budget.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

// The ranks under one bound.
struct Sharers {
  MemoryBound bound;
  MemoryDemand sum{};
  std::vector<int> ranks{};
};

std::string name_memory_size(std::uint64_t bytes) {
  auto amount = static_cast<double>(bytes) / (1U << 20U);
  const auto* unit = "MGT";
  for (; amount >= 1024 && unit[1] != '\0'; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}iB", amount, *unit);
}

// What the bound is, and how to get more.
std::pair<const char*, const char*> explain_bound(MemoryBound::Kind kind) {
  switch (kind) {
    case MemoryBound::Kind::machine:
      return {"the machine's memory limit, RAM and swap together,",
              "spread the ranks over more machines"};
    case MemoryBound::Kind::strict_overcommit:
      return {"the kernel's commit limit (vm.overcommit_memory is 2)",
              "raise it with sysctl vm.overcommit_ratio"};
    case MemoryBound::Kind::cgroup_v1:
      return {"the cgroup's memory limit (memory.limit_in_bytes)",
              "raise it for the container or job"};
    default:
      return {"the cgroup's memory limit (memory.max)", "raise it for the container or job"};
  }
}

}  // namespace

bool needs_bounds(std::span<const MemoryDemand> demands) {
  return std::ranges::any_of(demands, [](const MemoryDemand& demand) {
    return (demand.held + demand.wanted) >> 20U != demand.held >> 20U;
  });
}

std::string find_shortage(std::span<const MemoryDemand> demands,
                          std::span<const std::array<MemoryBound, 2>> bounds,
                          std::span<const int> nodes, std::span<const int> members) {
  // A cgroup comes before its machine, since it is mostly the tighter bound.
  std::map<std::tuple<MemoryBound::Kind, int, std::uint64_t>, Sharers, std::greater<>> all;
  for (std::size_t rank = 0; rank < demands.size(); ++rank) {
    for (const MemoryBound& bound : bounds[rank]) {
      if (bound.capacity == MemoryBound().capacity) continue;
      Sharers& sharers =
          all.try_emplace({bound.kind, nodes[rank], bound.id}, Sharers{bound}).first->second;
      sharers.sum.wanted += demands[rank].wanted;
      sharers.sum.held += demands[rank].held;
      sharers.ranks.push_back(members[rank]);
    }
  }
  for (const auto& [key, sharers] : all) {
    // The kernel's figure lacks what is held but untouched, and the two overlap in the rest.
    const std::uint64_t taken = std::max(sharers.bound.used, sharers.sum.held);
    if (sharers.sum.wanted == 0 || taken + sharers.sum.wanted <= sharers.bound.capacity) continue;
    const auto [bound, remedy] = explain_bound(sharers.bound.kind);
    return fmt::format(
        "{} asked for {} in all, but {} is {}, of which {} is in use; allocate less, or {}",
        name_ranks(sharers.ranks), name_memory_size(sharers.sum.wanted), bound,
        name_memory_size(sharers.bound.capacity), name_memory_size(taken), remedy);
  }
  return {};
}

}  // namespace cohort::detail
