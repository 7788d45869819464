// Finds the control groups whose limits apply to this process, and reads their CPU quota.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

namespace cohort::detail {

struct Cgroup {
  std::filesystem::path folder;
  bool unified = false;  ///< Version 2, whose files have other names than version 1's.
};

/// This process's group and the visible groups above it, in each hierarchy that may have
/// `controller`, such as "cpu". `root` is where /proc and /sys are.
std::vector<Cgroup> cgroups_of(std::string_view controller, const std::filesystem::path& root);

/// How many CPUs' worth of time this process's cgroup grants; 0 for no limit.
double cpu_quota(const std::filesystem::path& root = "/");

}  // namespace cohort::detail
