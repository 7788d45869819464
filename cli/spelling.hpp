// Lets options be spelt as they are for torchrun and horovodrun.
#pragma once

#include <string>
#include <vector>

#include "cohort/error.hpp"
#include "command.hpp"

namespace cohort::cli {

/// An option that the command does not take.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// Returns the command's name and arguments with each option under its last name, and its value as
/// the next word. An option may have been typed with underscores, or cut short where that leaves no
/// doubt. Another program's words go to `command.program` as they are: they start after "--", or
/// else at the first word that belongs to no option.
std::vector<std::string> spell_out(const Command& command, const std::vector<std::string>& words);

}  // namespace cohort::cli
