// Runs `cohort check`.
#pragma once

#include <string>

#include "support/command.hpp"

namespace cohort::test {

/// Checks a backend, which may be one of `test_plugins()`, on spawned ranks. `more` are flags.
Ended run_check(const std::string& backend, int ranks, const Words& more = {});

/// Expects that every row was run and has passed.
void expect_passed(const Ended& ended, const std::string& backend, int ranks);

}  // namespace cohort::test
