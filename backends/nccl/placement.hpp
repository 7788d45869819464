// Checks which GPUs the ranks of a node have taken, and which of them each rank can see.
#pragma once

#include "cohort/host.hpp"

namespace cohort::nccl {

/// Collective on the world. Throws if two ranks are on one GPU. Warns, once for each node, if a
/// rank cannot reach the GPU of another rank on its node.
void check_placement(const Host& host, int device);

}  // namespace cohort::nccl
