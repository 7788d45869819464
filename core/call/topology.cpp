#include "call/topology.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace cohort::detail {

Topology::Topology(std::string name, std::vector<int> world_ranks, const Placement& placement)
    : id(std::move(name)), members(std::move(world_ranks)) {
  std::map<int, int> numbers;
  for (const int member : members) {
    if (member == placement.rank) rank = static_cast<int>(nodes.size());
    nodes.push_back(numbers.try_emplace(placement.nodes.at(member), numbers.size()).first->second);
  }
  node_count = static_cast<int>(numbers.size());
  local_rank = static_cast<int>(std::count(nodes.begin(), nodes.begin() + rank, nodes[rank]));
  local_size = static_cast<int>(std::count(nodes.begin(), nodes.end(), nodes[rank]));
}

Topology Topology::world(const Placement& placement) {
  std::vector<int> all(placement.nodes.size());
  std::iota(all.begin(), all.end(), 0);
  return {std::string(world_id), std::move(all), placement};
}

Topology Topology::select(std::string name, std::vector<int> ranks,
                          const Placement& placement) const {
  for (int& chosen : ranks) chosen = members[chosen];
  return {std::move(name), std::move(ranks), placement};
}

bool Topology::is_world() const { return id == world_id; }

std::vector<int> Topology::ranks_on_node() const {
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (nodes[other] == nodes[rank]) ranks.push_back(other);
  }
  return ranks;
}

}  // namespace cohort::detail
