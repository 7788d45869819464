// Loads a plugin or the CUDA module, together with the libraries that it was linked with.
#pragma once

#include <filesystem>
#include <string_view>

namespace cohort::detail {

/// Returns the `dlopen` handle of the file at an absolute path. It is never unloaded. Throws an
/// `Error` that calls the file `what`, as in "the plugin", and gives the cause and a remedy.
void* open_shared_object(const std::filesystem::path& file, std::string_view what);

}  // namespace cohort::detail
