// Buffers of the conformance suite on a GPU or other device.
#pragma once

#include <memory>

#include "check/memory.hpp"

namespace cohort::check {

/// Selects this rank's device, and makes blocks there.
[[nodiscard]] std::unique_ptr<Memory> make_device_memory();

}  // namespace cohort::check
