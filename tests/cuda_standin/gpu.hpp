// What the stand-in's other libraries may ask of the simulated GPUs.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda_standin/standin.hpp"

#pragma GCC visibility push(default)

namespace standin {

struct Claim;
struct Stream;

/// A point in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;
  std::shared_ptr<Claim> behind{};  ///< That of the newest NCCL kernel before this point.
};

/// What decides which of several NCCL kernels starts first.
struct Precedence {
  int rank;
  bool only_receives;
};

struct Kernel {
  /// Is tried until it returns true. A graph keeps it untried, and each replay runs a copy.
  std::function<bool()> step = [] { return true; };
  /// Kernels that share this mark run in the order of their launches, whatever their streams.
  std::shared_ptr<Mark> sequence{};
  /// Is set for a kernel that needs the GPU to itself.
  std::optional<Precedence> precedence{};
  bool is_copy = false;
};

/// Guards all state of the stand-in. Kernels run under it.
std::unique_lock<std::recursive_mutex> lock();

// The functions from here to `capture_of` need the lock.

/// The stream that a handle means on the calling thread.
std::shared_ptr<Stream> stream_of(cudaStream_t handle);
int device_of(const Stream& stream);

/// Enqueues a kernel, or adds it to the graph that the stream is capturing.
cudaError_t submit(const std::shared_ptr<Stream>& stream, Kernel kernel);

/// Makes one stream wait for what another holds now, as an event would.
cudaError_t order_after(const std::shared_ptr<Stream>& later,
                        const std::shared_ptr<Stream>& earlier);

/// The id of the capture that a stream is in, or 0.
std::uint64_t capture_of(const Stream& stream);

/// Asks for the work before a mark, and says whether it is done. The first answer is always no.
bool has_passed(const Mark& mark);

/// Waits for all enqueued work, as freeing memory does. The caller must not hold the lock.
void wait_for_all_work();

/// The GPU that holds this memory, or -1.
int device_of(const void* data);

/// The GPUs that CUDA_VISIBLE_DEVICES leaves, by their physical numbers.
std::vector<int> visible_gpus();

/// The code that `inject` has set for this call, or 0.
int injected(const char* function);

Counters& mutable_counters();

int number_from(const char* variable, int otherwise);

[[noreturn]] void violation(const std::string& rule);

}  // namespace standin

#pragma GCC visibility pop
