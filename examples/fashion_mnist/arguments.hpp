#pragma once

#include <optional>
#include <string>

#include "dataset.hpp"

namespace fashion {

struct Arguments {
  std::string backend = "auto";
  std::optional<int> nproc;
  int epochs = 3;
  std::uint64_t seed = 0;
  std::string data = default_folder;
  int show_steps = 0;
};

/// Prints the usage and exits for --help, with status 0, and for a mistake, with status 2.
Arguments parse_arguments(int argc, char** argv);

}  // namespace fashion
