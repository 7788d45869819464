// Thin wrappers of single system calls, and the error for one that fails.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cohort::detail {

/// Throws an `Error` that reads "<action>: <what errno says>". Where a resource limit is the
/// cause, it goes on to name the limit and the remedy.
[[noreturn]] void throw_errno(std::string_view action);

std::string host_name();

/// "1.0.0"
std::string library_version();

/// 128 random bits, as hexadecimal digits.
std::string random_token();

/// The most CPUs that Linux can be built for.
inline constexpr int cpu_limit = 8192;

/// The CPUs that this thread may run on.
std::vector<int> allowed_cpus();

/// Confines this thread, and those that it starts later, to these CPUs. It does not allocate.
/// Returns false if the kernel refuses.
bool set_allowed_cpus(const std::vector<int>& cpus) noexcept;

}  // namespace cohort::detail
