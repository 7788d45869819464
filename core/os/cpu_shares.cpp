#include "os/cpu_shares.hpp"

#include <algorithm>
#include <iterator>
#include <map>
#include <set>
#include <tuple>

namespace cohort::detail {
namespace {

// A part of the machine, such as a socket or a cache, and how many ranks will run in it.
struct CpuDomain {
  std::vector<Cpu> cpus;
  int ranks = 0;
};

using CpuDomains = std::vector<CpuDomain>;

int count_of(const std::vector<Cpu>& cpus, int Cpu::* field) {
  return static_cast<int>(numbers_of(cpus, field).size());
}

CpuDomains group_cpus(const std::vector<Cpu>& cpus, int Cpu::* field) {
  std::map<int, std::vector<Cpu>> groups;
  for (const Cpu& cpu : cpus) groups[cpu.*field].push_back(cpu);
  CpuDomains domains;
  for (auto& group : groups) domains.push_back({std::move(group.second)});
  return domains;
}

// Splits each domain by `field`, and leaves out the parts that get no rank. Each rank goes where it
// leaves the most cores per rank, or the most CPUs once every core has a rank.
CpuDomains subdivide(const CpuDomains& domains, int Cpu::* field) {
  CpuDomains occupied;
  for (const CpuDomain& domain : domains) {
    CpuDomains parts = group_cpus(domain.cpus, field);
    std::vector<int> cores;
    cores.reserve(parts.size());
    for (const CpuDomain& part : parts) cores.push_back(count_of(part.cpus, &Cpu::core));
    const auto appeal = [&](std::size_t index) {
      const CpuDomain& part = parts[index];
      const bool has_free_core = part.ranks < cores[index];
      const double size = has_free_core ? cores[index] : static_cast<double>(part.cpus.size());
      return std::tuple(has_free_core, size / (part.ranks + 1), -part.ranks);
    };
    for (int rank = 0; rank < domain.ranks; ++rank) {
      std::size_t best = 0;
      for (std::size_t part = 1; part < parts.size(); ++part) {
        if (appeal(part) > appeal(best)) best = part;
      }
      ++parts[best].ranks;
    }
    std::ranges::copy_if(parts, std::back_inserter(occupied),
                         [](const CpuDomain& part) { return part.ranks > 0; });
  }
  return occupied;
}

// Sockets come above NUMA nodes only if no node spans several. One does where the firmware
// interleaves memory, and in a virtual machine that calls each CPU a socket.
CpuDomains divide_into_sockets(const CpuDomain& machine) {
  for (const CpuDomain& node : group_cpus(machine.cpus, &Cpu::numa_node)) {
    if (count_of(node.cpus, &Cpu::socket) > 1) return {machine};
  }
  return subdivide({machine}, &Cpu::socket);
}

// The most cores that every rank can have.
int cores_per_rank(const CpuDomains& domains) {
  std::set<int> sizes;
  for (const CpuDomain& domain : domains)
    sizes.insert(count_of(domain.cpus, &Cpu::core) / domain.ranks);
  return *sizes.begin();
}

// Gives each of a domain's ranks `size` cores: a run of its fast cores, and then of its slow ones.
void deal_cores(const CpuDomain& domain, int size, std::vector<CpuShare>& shares) {
  CpuDomains cores = group_cpus(domain.cpus, &Cpu::core);
  std::ranges::sort(cores, {}, [](const CpuDomain& core) {
    const Cpu& cpu = core.cpus.front();
    return std::tuple(cpu.is_slow, cpu.socket, cpu.numa_node, cpu.cache, cpu.core);
  });
  const auto fast_cores = std::ranges::count_if(
      cores, [](const CpuDomain& core) { return !core.cpus.front().is_slow; });
  auto next_slow = cores.begin() + fast_cores;
  for (int rank = 0; rank < domain.ranks; ++rank) {
    auto next_fast = cores.begin() + fast_cores * rank / domain.ranks;
    const auto end_of_fast = cores.begin() + fast_cores * (rank + 1) / domain.ranks;
    CpuShare& share = shares.emplace_back();
    for (int taken = 0; taken < size; ++taken) {
      const CpuDomain& core = next_fast != end_of_fast ? *next_fast++ : *next_slow++;
      share.insert(share.end(), core.cpus.begin(), core.cpus.end());
    }
  }
}

std::vector<CpuShare> share_hardware_threads(const CpuDomains& caches) {
  std::vector<CpuShare> shares;
  for (const CpuDomain& core : subdivide(caches, &Cpu::core)) {
    for (int rank = 0; rank < core.ranks; ++rank) shares.push_back({core.cpus.at(rank)});
  }
  return shares;
}

}  // namespace

std::vector<CpuShare> share_cores(const std::vector<Cpu>& cpus, int ranks) {
  const CpuDomains machine{{cpus, ranks}};
  const CpuDomains sockets = divide_into_sockets(machine.front());
  const CpuDomains nodes = subdivide(sockets, &Cpu::numa_node);
  const CpuDomains caches = subdivide(nodes, &Cpu::cache);
  if (ranks > count_of(cpus, &Cpu::core)) return share_hardware_threads(caches);

  const CpuDomains& widest = count_of(cpus, &Cpu::numa_node) >= 2 * ranks ? machine : nodes;
  const CpuDomains* chosen = &widest;
  for (const CpuDomains* narrower : {&sockets, &nodes, &caches}) {
    if (4 * cores_per_rank(*narrower) >= 3 * cores_per_rank(widest)) chosen = narrower;
  }
  const int size = cores_per_rank(*chosen);
  std::vector<CpuShare> shares;
  for (const CpuDomain& domain : *chosen) deal_cores(domain, size, shares);
  return shares;
}

std::vector<CpuShare> share_numa_nodes(const std::vector<Cpu>& cpus, int ranks) {
  std::vector<CpuShare> shares;
  for (const CpuDomain& node : subdivide(divide_into_sockets({cpus, ranks}), &Cpu::numa_node))
    shares.insert(shares.end(), node.ranks, node.cpus);
  return shares;
}

std::vector<int> numbers_of(const std::vector<Cpu>& cpus, int Cpu::* field) {
  std::set<int> numbers;
  for (const Cpu& cpu : cpus) numbers.insert(cpu.*field);
  return {numbers.begin(), numbers.end()};
}

}  // namespace cohort::detail
