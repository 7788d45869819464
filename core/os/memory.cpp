#include "os/memory.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <string>

#include "os/cgroup.hpp"

namespace cohort::detail {
namespace {

using NamedNumbers = std::map<std::string, std::uint64_t>;

// Reads a file that has a name and a number on each line.
NamedNumbers numbers_in(const std::filesystem::path& path) {
  NamedNumbers numbers;
  std::ifstream file(path);
  std::string name;
  std::string rest;
  for (std::uint64_t value = 0; file >> name >> value && std::getline(file, rest);) {
    numbers[name] = rest.ends_with("kB") ? value * 1024 : value;
  }
  return numbers;
}

// None if the file is missing, or says "max".
std::optional<std::uint64_t> number_in(const std::filesystem::path& path) {
  std::uint64_t value = 0;
  return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

std::uint64_t room_in(const MemoryBound& bound) {
  return bound.capacity - std::min(bound.used, bound.capacity);
}

MemoryBound bound_of_cgroup(const std::filesystem::path& folder, bool unified, std::uint64_t swap) {
  // Version 1 has no word for "unlimited", and gives a number near 2^63.
  const auto limit = number_in(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
  struct stat status{};
  if (!limit || *limit >> 62U != 0 || ::stat(folder.c_str(), &status) != 0) return {};
  NamedNumbers use = numbers_in(folder / "memory.stat");
  if (unified) {
    swap = std::min(swap, number_in(folder / "memory.swap.max").value_or(swap));
    return {MemoryBound::Kind::cgroup_v2, status.st_ino, *limit + swap, use["anon"] + use["shmem"]};
  }
  const auto with_swap = number_in(folder / "memory.memsw.limit_in_bytes");
  return {MemoryBound::Kind::cgroup_v1, status.st_ino,
          std::min(*limit + swap, with_swap.value_or(*limit + swap)),
          use["total_rss"] + use["total_shmem"]};
}

MemoryBound tightest_cgroup(const std::filesystem::path& root, std::uint64_t swap) {
  MemoryBound tightest;
  for (const Cgroup& group : cgroups_of("memory", root)) {
    const MemoryBound bound = bound_of_cgroup(group.folder, group.unified, swap);
    if (room_in(bound) < room_in(tightest)) tightest = bound;
  }
  return tightest;
}

}  // namespace

std::array<MemoryBound, 2> memory_bounds(const std::filesystem::path& root) {
  NamedNumbers info = numbers_in(root / "proc/meminfo");
  MemoryBound machine;
  if (info["MemTotal:"] != 0) {
    machine.capacity = info["MemTotal:"] + info["SwapTotal:"];
    machine.used = info["AnonPages:"] + info["Shmem:"];
  }
  // In this mode, touching shared memory beyond the kernel's limit raises SIGBUS.
  if (number_in(root / "proc/sys/vm/overcommit_memory") == 2U) {
    const MemoryBound strict{MemoryBound::Kind::strict_overcommit, 0, info["CommitLimit:"],
                             info["Committed_AS:"]};
    if (room_in(strict) < room_in(machine)) machine = strict;
  }
  return {machine, tightest_cgroup(root, info["SwapTotal:"])};
}

}  // namespace cohort::detail
