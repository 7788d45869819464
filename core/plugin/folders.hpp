// The folders that files are found relative to. They are noted as libcohort is loaded, since the
// program may change its working directory afterwards.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cohort::detail {

/// Where libcohort is, and with it the bundled plugins, the CUDA module and the launch stub.
const std::filesystem::path& library_folder();

/// The working directory when libcohort was loaded. Empty if it had been removed.
const std::filesystem::path& starting_folder();

/// The absolute paths that a path from the user may mean. A relative one is taken from the
/// working directory first, and then from the starting folder.
std::vector<std::filesystem::path> resolve_path(const std::string& typed);

}  // namespace cohort::detail
