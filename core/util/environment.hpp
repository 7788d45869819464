#pragma once

#include <map>
#include <optional>
#include <string>

namespace cohort::detail {

using Environment = std::map<std::string, std::string>;

/// A copy of this process's variables.
Environment current_environment();

/// A variable's value. An empty one counts as unset.
std::optional<std::string> lookup(const Environment& environment, const std::string& name);

}  // namespace cohort::detail
