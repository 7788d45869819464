#include "os/environment.hpp"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <string_view>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

void add_variable(Environment& environment, std::string_view entry) {
  if (const auto equals = entry.find('='); equals != std::string_view::npos) {
    environment.emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
}

}  // namespace

Environment current_environment() {
  Environment environment;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    add_variable(environment, *entry);
  }
  return environment;
}

Environment environment_of(pid_t pid) {
  Environment environment;
  std::ifstream file("/proc/" + std::to_string(pid) + "/environ");
  for (std::string entry; std::getline(file, entry, '\0');) add_variable(environment, entry);
  return environment;
}

std::string expand_home(const std::string& path) {
  const char* home = std::getenv("HOME");
  return home != nullptr && path.starts_with("~/") ? home + path.substr(1) : path;
}

std::optional<std::string> lookup(const Environment& environment, const std::string& name) {
  const auto found = environment.find(name);
  if (found == environment.end()) return std::nullopt;
  std::string value = cleaned(found->second);
  if (value.empty()) return std::nullopt;
  return value;
}

}  // namespace cohort::detail
