#include "plugin/folders.hpp"

#include <dlfcn.h>

#include "cohort/plugin.h"
#include "os/environment.hpp"

namespace cohort::detail {
namespace {

namespace fs = std::filesystem;

struct Folders {
  fs::path library;
  fs::path starting;
};

// Never destroyed: scopes may still end while the process exits.
const Folders& folders() {
  static const auto* const instance = [] {
    // The cohort command has a copy of this code, so ask for a function that only libcohort has.
    Dl_info library{};
    ::dladdr(reinterpret_cast<void*>(&cohort_register_plugin), &library);
    std::error_code ignored;
    return new Folders{fs::weakly_canonical(library.dli_fname, ignored).parent_path(),
                       fs::current_path(ignored)};
  }();
  return *instance;
}

[[maybe_unused]] const Folders& folders_at_load = folders();

}  // namespace

const fs::path& library_folder() { return folders().library; }

const fs::path& starting_folder() { return folders().starting; }

std::vector<fs::path> resolve_path(const std::string& typed) {
  const fs::path path = expand_home(typed);
  if (path.is_absolute()) return {path};
  std::error_code ignored;
  const fs::path current = fs::current_path(ignored);
  std::vector<fs::path> paths;
  if (!current.empty()) paths.push_back(current / path);
  if (!starting_folder().empty() && starting_folder() != current) {
    paths.push_back(starting_folder() / path);
  }
  return paths;
}

}  // namespace cohort::detail
