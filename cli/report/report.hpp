#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort report [PID]`: what the ranks of a running job are doing.
Command report_command();

}  // namespace cohort::cli
