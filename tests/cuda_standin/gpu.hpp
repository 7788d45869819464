// The simulated GPU behind the stand-in's libraries.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "cuda_standin/standin.hpp"

#pragma GCC visibility push(default)

namespace standin {

struct Stream;

/// A point in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;
};

/// Guards all state of the stand-in. Kernels run under it.
std::unique_lock<std::recursive_mutex> lock();

/// As `launch`, but the kernel also runs after `after`. Returns the point behind it.
Mark launch_after(cudaStream_t handle, const Mark& after, std::function<bool()> kernel);

/// Asks for the work before a mark, and says whether it is done. The first answer is always no.
bool has_passed(const Mark& mark);

/// The GPU that holds this memory, or -1.
int device_of(const void* data);
int device_of(cudaStream_t stream);

/// The code that `inject` has set for this call, or 0.
int injected(const char* function);

Counters& mutable_counters();

int number_from(const char* variable, int otherwise);

[[noreturn]] void violation(const std::string& rule);

}  // namespace standin

#pragma GCC visibility pop
