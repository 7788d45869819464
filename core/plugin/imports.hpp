// What a shared object needs from others, read from its file without loading it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cohort::detail {

struct Imports {
  std::vector<std::string> libraries;  ///< Its DT_NEEDED entries, such as "libc.so.6".
  std::vector<std::string> symbols;    ///< Its undefined symbols, mangled.
};

/// Leaves out whatever cannot be read, since `dlopen` is better at saying what is wrong with a
/// file.
Imports read_imports(const std::filesystem::path& file);

}  // namespace cohort::detail
