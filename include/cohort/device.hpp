// Choosing a GPU. docs/gpu.md describes calls on GPU memory.
#pragma once

#include "cohort/types.hpp"

namespace cohort {

/// Starts CUDA, makes this rank's GPU current on the calling thread, and returns it. That GPU is
/// the local rank modulo the number of visible GPUs, and `device()` reports it until the scope
/// ends. `nccl` selects it by itself. Not collective. Throws `Error` if there is no driver or no
/// GPU.
COHORT_API Device select_device();

}  // namespace cohort
