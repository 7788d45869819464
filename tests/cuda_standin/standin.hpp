// A stand-in for the CUDA runtime, the driver and NCCL, and the controls that tests have over it.
//
// It is stricter than the real libraries, so that what they forgive by luck fails here:
// - the host faults when it touches device memory, and new memory is full of `poison`;
// - work on a stream runs only once something waits for it, or after a delay;
// - a non-blocking NCCL call is "in progress", and off its stream, until it has been polled twice;
// - calls that do not match hang, as does a call whose peer has died;
// - freeing memory, and so ending a communicator, waits for the whole GPU;
// - a broken rule that the real libraries do not detect ends the process with a message.
//
// STANDIN_GPUS sets the number of GPUs (8), STANDIN_DRIVER the driver's CUDA version, and
// STANDIN_NCCL the version code of NCCL.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>

#pragma GCC visibility push(default)

namespace standin {

inline constexpr int poison = 0xCD;

/// Enqueues a kernel. It is tried until it returns true, and must not call CUDA.
void launch(cudaStream_t stream, std::function<bool()> kernel);

/// Where a kernel finds `bytes` of device or pinned memory; null if they are neither.
std::byte* view(const void* data, std::size_t bytes);

/// How long work that nothing waits for stays undone. 2 ms at first.
void set_delay(std::chrono::milliseconds delay);

/// Makes the next call of a function return `code`. The name "async" fails a communicator in the
/// background instead.
void inject(const std::string& function, int code);

struct Counters {
  int created = 0;       ///< Allocations, streams, events and communicators.
  int device_syncs = 0;  ///< Waits for the whole GPU, implied ones too.
  int copies = 0;
  int copies_in_flight = 0;  ///< The most that were enqueued and unfinished at once.
  int communicators = 0;     ///< Those that are open.
  int nccl_calls = 0;
  bool started = false;  ///< Whether this process has started CUDA.
};

Counters counters();

}  // namespace standin

#pragma GCC visibility pop
