// A stand-in for the CUDA runtime, the driver and NCCL, and the controls that tests have over it.
//
// It is stricter than the real libraries, so that what they forgive by luck fails here:
// - the host faults when it touches device memory, and new memory is full of `poison`;
// - work on a stream runs only once something waits for it, or after a delay;
// - an NCCL kernel that has started keeps all others off its GPU until it ends. A group is one
//   kernel for each communicator. Copies and other kernels still run;
// - if several NCCL kernels could start, one that only receives goes first. Otherwise the oldest
//   does on even ranks, and the newest on odd ones;
// - a non-blocking NCCL call is "in progress", and off its stream, until it has been polled twice;
// - the first transfer from one rank to another, and the first collective, stay in progress until
//   the peers have made their calls, because NCCL connects them only then. So do the peers' calls,
//   until all new connections of the group are made;
// - a group runs its collectives first. Its nth send to a peer and nth receive from it then wait
//   for all of its earlier transfers;
// - calls that do not match hang, as does a call whose peer has died;
// - freeing memory, and so ending a communicator, waits for the whole GPU;
// - a broken rule that the real libraries do not detect ends the process with a message.
//
// It reads these variables:
//   STANDIN_GPUS      The number of GPUs (8).
//   STANDIN_DRIVER    The driver's CUDA version (that of the headers).
//   STANDIN_NCCL      NCCL's version code, such as 22501 (that of the headers). The stand-in then
//                     has that release's faults, and only its functions and settings.
//   STANDIN_STRICT    0 lets all NCCL kernels advance together.
//   STANDIN_CONFINED  1 puts the GPUs that CUDA_VISIBLE_DEVICES hides out of NCCL's reach too, as
//                     the control group of a Slurm task does. Connecting to their ranks then fails.
// Of NCCL's own variables it honours NCCL_HOSTID, NCCL_MULTI_RANK_GPU_ENABLE, NCCL_P2P_DISABLE,
// NCCL_RUNTIME_CONNECT, NCCL_COMM_BLOCKING and NCCL_COMM_SPLIT_SHARE_RESOURCES.
#pragma once

#include <cuda_runtime_api.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <string>

#pragma GCC visibility push(default)

namespace standin {

inline constexpr int poison = 0xCD;

/// Enqueues a kernel. It is tried until it returns true, and must not call CUDA. On a capturing
/// stream it joins the graph, and each replay runs a copy of it.
void launch(cudaStream_t stream, std::function<bool()> kernel);

/// Where a kernel finds `bytes` of device or pinned memory; null if they are neither.
std::byte* view(const void* data, std::size_t bytes);

/// How long work that nothing waits for stays undone. 2 ms at first.
void set_delay(std::chrono::milliseconds delay);

/// How long after its launch an NCCL kernel waits for a second one that could start in its place.
/// 0 at first. With a long wait, two launches that nothing orders are sure to compete.
void set_wait_for_rival(std::chrono::milliseconds wait);

/// How much memory each GPU has. 80 GiB at first.
void set_memory(std::size_t bytes);

/// Makes the next call of a function return `code`. The name "async" fails a communicator in the
/// background instead.
void inject(const std::string& function, int code);

/// Codes to inject into "ncclCommAbort". That call and all later ones then never return.
inline constexpr int hang_after_ending_kernels = -1;
inline constexpr int hang_without_ending_kernels = -2;

struct Counters {
  int created = 0;       ///< Allocations, streams, events and communicators.
  int device_syncs = 0;  ///< Waits for the whole GPU, implied ones too.
  int copies = 0;
  int copies_in_flight = 0;  ///< The most that were enqueued and unfinished at once.
  int communicators = 0;     ///< Those that are open.
  int nccl_calls = 0;
  bool started = false;      ///< Whether this process has started CUDA.
  int nccl_groups = 0;       ///< Those launched or captured. A call outside a group counts as one.
  int connection_sets = 0;   ///< Those that are open. Relatives under splitShare have one together.
  int registered = 0;        ///< Live registrations by ncclCommRegister.
  int nccl_allocations = 0;  ///< Live allocations by ncclMemAlloc.
};

Counters counters();

/// The fields of ncclConfig_t that were set for this process's latest communicator, by name, such
/// as {"maxCTAs", "8"}. A field that NCCL's version lacks is left out, because NCCL ignores it.
std::map<std::string, std::string> last_config();

}  // namespace standin

#pragma GCC visibility pop
