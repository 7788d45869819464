#pragma once

#include "cohort/dist_model.hpp"

namespace cohort::nccl {

/// Looks for a recent NCCL, a driver and a GPU without starting CUDA, so a fork may follow.
BackendFacts probe_machine();

}  // namespace cohort::nccl
