#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort check`: runs the conformance suite on a backend and prints its table.
Command check_command();

}  // namespace cohort::cli
