#pragma once

#include "command.hpp"

namespace cohort::cli {

/// `cohort bench`: times operations over a range of sizes, and prints tables or JSON.
Command bench_command();

}  // namespace cohort::cli
