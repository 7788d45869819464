#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort info`: what a program started in its place would find. It does not communicate.
Command info_command();

}  // namespace cohort::cli
