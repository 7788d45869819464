// Where each CPU lies in the machine, as sysfs describes it. A CPU is one hardware thread.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cohort::detail {

/// Two CPUs share a socket, a NUMA node, a cache or a core if they have the same number for it.
struct Cpu {
  static constexpr int unknown_node = -1;

  int id = 0;
  int socket = 0;
  int numa_node = unknown_node;
  int cache = 0;  ///< The last-level cache.
  int core = 0;
  bool is_slow = false;  ///< Whether it is on an efficiency core of a hybrid processor.
};

/// Describes the CPUs in `ids`, in that order. `root` is where /sys is. Where files are missing,
/// each CPU is a core, each socket has one cache, and the machine has one socket.
std::vector<Cpu> read_cpu_topology(const std::vector<int>& ids,
                                   const std::filesystem::path& root = "/");

/// Ascending numbers in the kernel's notation, as in "0-3,8".
std::string format_ranges(const std::vector<int>& numbers);

}  // namespace cohort::detail
