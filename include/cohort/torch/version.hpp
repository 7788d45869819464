// Refuses a libtorch that is too old, before other errors can hide the cause.
#pragma once

#include <torch/version.h>

// 2.3 added the unsigned element types, and 2.1 still has a c10::optional of its own.
#if TORCH_VERSION_MAJOR < 2 || (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 3)
#error "cohort needs libtorch 2.3 or later, but the libtorch on the include path is older"
#endif
