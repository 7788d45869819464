// Finds the COHORT_* variables that look like misspelt settings.
#pragma once

#include <map>
#include <string>

#include "os/environment.hpp"

namespace cohort::detail {

/// Maps each one to a hint, as in "; did you mean X?". Other variables that start with
/// COHORT_ may be the user's or a plugin's own, and are left out.
std::map<std::string, std::string> misspelt_variables(const Environment& environment);

}  // namespace cohort::detail
