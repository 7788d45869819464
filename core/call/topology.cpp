#include "call/topology.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "control/messages.hpp"

namespace cohort::detail {

Topology::Topology(std::string name, std::vector<int> world_ranks, int own_world_rank,
                   const std::vector<int>& world_nodes)
    : id(std::move(name)), members(std::move(world_ranks)) {
  std::map<int, int> numbers;
  for (const int member : members) {
    if (member == own_world_rank) rank = static_cast<int>(nodes.size());
    nodes.push_back(numbers.try_emplace(world_nodes.at(member), numbers.size()).first->second);
  }
  node_count = static_cast<int>(numbers.size());
  local_rank = static_cast<int>(std::count(nodes.begin(), nodes.begin() + rank, nodes[rank]));
  local_size = static_cast<int>(std::count(nodes.begin(), nodes.end(), nodes[rank]));
}

Topology Topology::world(int rank, const std::vector<int>& nodes) {
  std::vector<int> all(nodes.size());
  std::iota(all.begin(), all.end(), 0);
  return {std::string(world_id), std::move(all), rank, nodes};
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
