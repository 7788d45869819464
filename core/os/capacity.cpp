#include "os/capacity.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <map>
#include <optional>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

// Controllers that are mounted together come in any order, as in "cpuacct,cpu".
bool lists_controller(std::string_view list, std::string_view controller) {
  return std::ranges::count(split(list, ','), controller) != 0;
}

// In mountinfo, a space or a backslash in a path is a backslash and three octal digits.
fs::path unescape_mount_path(std::string text) {
  for (std::size_t at = 0; at + 4 <= text.size(); ++at) {
    if (text[at] != '\\') continue;
    int code = 0;
    std::from_chars(text.data() + at + 1, text.data() + at + 4, code, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

// The mount point, and the group relative to it. A hierarchy may be mounted anywhere, and a
// container may be given only its own part of it.
std::pair<fs::path, fs::path> find_mount(const fs::path& group, bool unified,
                                         std::string_view controller, const fs::path& root) {
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE PART MOUNT_POINT ... - TYPE SOURCE OPTIONS
    if (line.find(unified ? " - cgroup2 " : " - cgroup ") == line.npos) continue;
    const std::vector<std::string> fields = split(line, ' ');
    if (fields.size() < 5 || (!unified && !lists_controller(fields.back(), controller))) continue;
    const fs::path below = group.lexically_relative(unescape_mount_path(fields[3]));
    const fs::path mount_point = root / unescape_mount_path(fields[4]).relative_path();
    std::error_code ignored;
    if (below.empty() || *below.begin() == ".." || !fs::exists(mount_point, ignored)) continue;
    return {mount_point, below == "." ? fs::path() : below};
  }
  const fs::path usual = root / "sys/fs/cgroup";
  return {unified ? usual : usual / controller, group.relative_path()};
}

struct Cgroup {
  fs::path folder;
  bool unified = false;  // Version 2, whose files have other names than version 1's.
};

// This process's group and the visible groups above it, in each hierarchy that may have
// `controller`, such as "cpu".
std::vector<Cgroup> cgroups_of(std::string_view controller, const fs::path& root) {
  std::vector<Cgroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // ID:CONTROLLERS:PATH, where the path may hold colons too.
    const std::size_t list = line.find(':') + 1;
    const std::size_t end = line.find(':', list);
    if (end == line.npos) continue;
    const bool unified = line.starts_with("0::");
    if (!unified && !lists_controller(line.substr(list, end - list), controller)) continue;
    auto [mount_point, group] = find_mount(line.substr(end + 1), unified, controller, root);
    for (;; group = group.parent_path()) {
      groups.push_back({mount_point / group, unified});
      if (group.empty()) break;
    }
  }
  return groups;
}

using NamedNumbers = std::map<std::string, std::uint64_t>;

// Reads a file that has a name and a number on each line.
NamedNumbers numbers_in(const fs::path& path) {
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
std::optional<std::uint64_t> number_in(const fs::path& path) {
  std::uint64_t value = 0;
  return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

std::uint64_t room_in(const MemoryBound& bound) {
  return bound.capacity - std::min(bound.used, bound.capacity);
}

MemoryBound bound_of_cgroup(const fs::path& folder, bool unified, std::uint64_t swap) {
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

}  // namespace

std::array<MemoryBound, 2> memory_bounds(const fs::path& root) {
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
  MemoryBound tightest;
  for (const auto& [folder, unified] : cgroups_of("memory", root)) {
    const MemoryBound bound = bound_of_cgroup(folder, unified, info["SwapTotal:"]);
    if (room_in(bound) < room_in(tightest)) tightest = bound;
  }
  return {machine, tightest};
}

double cpu_quota(const fs::path& root) {
  double tightest = 0;
  for (const Cgroup& group : cgroups_of("cpu", root)) {
    double quota = 0;
    double period = 0;
    // Version 2 keeps "quota period" in one file, and version 1 in two.
    if (!(std::ifstream(group.folder / "cpu.max") >> quota >> period)) {
      std::ifstream(group.folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
    }
    const double cpus = period > 0 ? quota / period : 0;
    if (cpus > 0 && (tightest == 0 || cpus < tightest)) tightest = cpus;
  }
  return tightest;
}

}  // namespace cohort::detail
