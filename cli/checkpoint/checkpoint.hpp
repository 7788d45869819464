// The `checkpoint` command, which lists a checkpoint's tensors, or merges them into one file.
#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort checkpoint PATH [--merge FILE] [--prefix PREFIX]`
Command checkpoint_command();

}  // namespace cohort::cli
