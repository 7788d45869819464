// Calls whose buffers are on the other side of the bus from where the backend wants them. One piece
// is copied through pinned memory while the backend works on another.
#pragma once

#include "device/gpu.hpp"
#include "host/engine.hpp"

namespace cohort::detail {

/// Runs a call on device buffers in host memory, once `ready` has passed. It returns when the
/// result is on the device.
void stage_to_host(Engine& engine, const Transport& transport, Request request,
                   const Gpu::Owned& ready, bool compare, std::int64_t timeout_ns);

/// Runs a call on host buffers on a stream-ordered backend, and waits for its result.
void stage_to_device(const Transport& transport, const cohort_call& call);

/// Sets staging buffers aside now. Allocating them later may have to wait for the GPU, on which a
/// receive could be pending.
void reserve_staging(const Gpu& gpu);

}  // namespace cohort::detail
