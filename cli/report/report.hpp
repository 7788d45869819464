// The `report` command, which asks the server of a running job what its ranks are doing.
#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort report [PID]`
Command report_command();

}  // namespace cohort::cli
