// Converts gradients to 16-bit floats for the network, and back.
#pragma once

#include "cohort/buffer.hpp"

namespace cohort::detail {

/// Rounds `scale` times each float32 or float64 of `in` to the 16-bit type of `out`.
void compress(ConstBuffer in, Buffer out, double scale);

/// Widens 16-bit floats again.
void expand(ConstBuffer in, Buffer out);

}  // namespace cohort::detail
