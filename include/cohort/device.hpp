// Chooses this rank's GPU or other accelerator. docs/gpu.md describes calls on device memory.
#pragma once

#include <memory>

#include "cohort/plugin.h"
#include "cohort/types.hpp"

namespace cohort {

/// Not collective. Starts the device's runtime, makes this rank's device current on the calling
/// thread, and returns it. Its kind is the backend's own, or else CUDA. Its ordinal comes from the
/// setting `device_ids`, or else is the local rank modulo the number of visible devices. `device()`
/// reports it until the scope ends. A stream-ordered backend, such as `nccl`, selects it without
/// this call. Throws `Error` if there is no driver or no such device.
COHORT_API Device select_device();

/// Not collective. The kind of device that the open scope's backend brings, or null if it has none
/// of its own, and device buffers are CUDA's. It starts nothing, and lives as long as the process.
[[nodiscard]] COHORT_API const cohort_accelerator* backend_accelerator();

/// Not collective. Makes a stream on the device that `select_device()` returns. `get()` is the
/// runtime's own handle, for `CallOptions::stream` and for the application's kernels. It may
/// outlive the scope. Throws `Error`.
[[nodiscard]] COHORT_API std::shared_ptr<void> make_stream();

}  // namespace cohort
