// Facts about this process and machine, and helpers around system calls.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "os/threads.hpp"

namespace cohort::detail {

/// Throws an `Error` that reads "<action>: <what errno says>". Where a resource limit is the
/// cause, it goes on to name the limit and the remedy.
[[noreturn]] void throw_errno(std::string_view action);

std::string host_name();

/// 128 random bits, as hexadecimal digits.
std::string random_token();

/// The CPUs that this thread may run on.
std::vector<int> allowed_cpus();

/// How many CPUs' worth of time this process's cgroup grants; 0 for no limit. `root` is where
/// /proc and /sys are.
double cpu_quota(const std::filesystem::path& root = "/");

}  // namespace cohort::detail
