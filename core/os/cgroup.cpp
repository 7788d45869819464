#include "os/cgroup.hpp"

#include <algorithm>
#include <charconv>
#include <fstream>
#include <string>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

// Controllers that are mounted together come in any order, as in "cpuacct,cpu".
bool lists_controller(std::string_view list, std::string_view controller) {
  const std::vector<std::string> names = split(list, ',');
  return std::find(names.begin(), names.end(), controller) != names.end();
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

struct MountedGroup {
  fs::path mount_point;
  fs::path group;  // Relative to the mount point.
};

// A hierarchy may be mounted anywhere, and a container may be given only its own part of it.
MountedGroup find_mount(const fs::path& group, bool unified, std::string_view controller,
                        const fs::path& root) {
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

// cgroup v2 keeps "quota period" in one file, and v1 in two.
double quota_in(const std::filesystem::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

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

double cpu_quota(const std::filesystem::path& root) {
  double tightest = 0;
  for (const Cgroup& group : cgroups_of("cpu", root)) {
    const double quota = quota_in(group.folder);
    if (quota > 0 && (tightest == 0 || quota < tightest)) tightest = quota;
  }
  return tightest;
}

}  // namespace cohort::detail
