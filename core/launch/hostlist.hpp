// Expands Slurm's compressed lists of hostnames and of task counts.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace cohort::detail {

/// "n[08-10],login" as n08, n09, n10 and login. Throws an `Error` that names `variable` if the list
/// is malformed, has more than `rank_limit` hosts, or has a name of more than 255 bytes.
std::vector<std::string> expand_hostlist(std::string_view variable, std::string_view list);

/// "2(x3),1" as 2, 2, 2 and 1. Throws like `expand_hostlist`.
std::vector<int> expand_counts(std::string_view variable, std::string_view list);

}  // namespace cohort::detail
