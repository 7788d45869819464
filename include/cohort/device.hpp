// Chooses this rank's GPU. docs/gpu.md describes calls on GPU memory.
#pragma once

#include "cohort/types.hpp"

namespace cohort {

/// Not collective. Starts CUDA, makes this rank's GPU current on the calling thread, and returns
/// it. Its ordinal is the local rank modulo the number of visible GPUs, and `device()` reports it
/// until the scope ends. The `nccl` backend selects that GPU without this call. Throws `Error` if
/// there is no driver or no GPU.
COHORT_API Device select_device();

}  // namespace cohort
