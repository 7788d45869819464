// How much memory and CPU time the machine and its control groups grant this process. In both
// functions, `root` is where /proc and /sys are.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <limits>

namespace cohort::detail {

/// One bound on the memory of several processes. It travels between ranks as plain bytes.
struct MemoryBound {
  enum class Kind : std::uint64_t { machine, strict_overcommit, cgroup_v1, cgroup_v2 };

  Kind kind = Kind::machine;
  /// Processes on one machine share a bound if its kind and this number are the same.
  std::uint64_t id = 0;
  /// In bytes, with swap. The default means no bound.
  std::uint64_t capacity = std::numeric_limits<std::uint64_t>::max();
  /// What counts against it now, without memory that can be reclaimed, such as the page cache.
  std::uint64_t used = 0;
};

/// The machine's bound, and that of the cgroup above this process that has the least room left.
std::array<MemoryBound, 2> memory_bounds(const std::filesystem::path& root = "/");

/// How many CPUs' worth of time this process's cgroup grants; 0 for no limit.
double cpu_quota(const std::filesystem::path& root = "/");

}  // namespace cohort::detail
