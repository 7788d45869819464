// The plugins that only tests use.
#pragma once

#include <string>
#include <vector>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

inline std::vector<std::string> backends_and_template() {
  std::vector<std::string> all = backends();
  all.emplace_back("template");
  return all;
}

/// Where the templates and the other plugins that only tests use are built.
inline std::string test_plugins() { return build_dir() / "test-plugins"; }

}  // namespace cohort::test
