// CUDA, the kind of device that buffers have unless the backend brings its own. Its table comes
// from libcohort-cuda.so, so that libcohort links no CUDA.
#pragma once

#include "cohort/plugin.h"

namespace cohort::detail {

/// Loads the module on first use. Throws `Error` if that fails.
const cohort_accelerator& cuda_accelerator();

/// Whether anything in this process has started CUDA, which does not survive a fork.
bool cuda_has_started();

}  // namespace cohort::detail
