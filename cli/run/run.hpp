#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort run`: starts this node's ranks of a job.
Command run_command();

}  // namespace cohort::cli
