// Divides a machine's CPUs between ranks. These functions read nothing but their arguments, of
// which `cpus` must not be empty. Consecutive ranks get neighbouring shares, and the ranks are
// spread over sockets and NUMA nodes in proportion to the cores there.
#pragma once

#include <vector>

#include "os/cpu_topology.hpp"

namespace cohort::detail {

using CpuShare = std::vector<Cpu>;

/// Gives each rank the same number of whole cores, and leaves the remainder unused.
///
/// A share lies in one NUMA node, unless there are at least two nodes for each rank. It also keeps
/// to one socket, node or last-level cache where that costs at most a quarter of its cores.
///
/// With more ranks than cores, ranks get single hardware threads. There must be a CPU for each.
std::vector<CpuShare> share_cores(const std::vector<Cpu>& cpus, int ranks);

/// Gives each rank all the CPUs of one NUMA node.
std::vector<CpuShare> share_numa_nodes(const std::vector<Cpu>& cpus, int ranks);

/// The distinct values of one field in ascending order, such as a share's cores for `&Cpu::core`.
std::vector<int> numbers_of(const std::vector<Cpu>& cpus, int Cpu::* field);

}  // namespace cohort::detail
