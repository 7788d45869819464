// Environment variables as a map, so that code which reads them can be given any set.
#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>

namespace cohort::detail {

using Environment = std::map<std::string, std::string>;

/// A copy of this process's variables.
Environment current_environment();

/// The variables with which a process was started. Empty for another user's.
Environment environment_of(pid_t pid);

/// Replaces a leading ~/ by the home folder, as a shell does except in quotes and in --flag=~/x.
std::string expand_home(const std::string& path);

/// A variable's value, without blanks or quotes around it. An empty one counts as unset.
std::optional<std::string> lookup(const Environment& environment, const std::string& name);

}  // namespace cohort::detail
