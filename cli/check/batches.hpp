// The row of the conformance suite for `CallBatch`.
#pragma once

#include "check/suite.hpp"

namespace cohort::check {

void check_batches(Context& context);

}  // namespace cohort::check
