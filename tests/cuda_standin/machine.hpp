// The state of the simulated GPUs, which only the stand-in's libcudart sees.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "cuda_standin/gpu.hpp"

namespace standin {

using Clock = std::chrono::steady_clock;

struct Task {
  std::function<bool()> step;
  std::vector<Mark> after;
  Clock::time_point enqueued;
};

struct Stream {
  int device = 0;
  bool blocking = true;  // Whether it is ordered with the default stream.
  bool capturing = false;
  std::deque<Task> tasks{};
  std::uint64_t finished = 0;
  std::uint64_t wanted = 0;

  [[nodiscard]] std::uint64_t end() const { return finished + tasks.size(); }
};

struct Block {
  std::byte* backing;
  std::size_t bytes;
  int device;  // -1 for pinned memory.
};

struct Event {
  int device;
  Mark mark{};
};

struct Gpu {
  std::recursive_mutex mutex;
  std::condition_variable_any wake;
  pid_t owner = 0;
  int count = 0;
  bool unloaded = false;
  std::map<const std::byte*, Block> blocks;
  std::map<const void*, std::shared_ptr<Stream>> streams;
  std::map<int, std::shared_ptr<Stream>> default_streams;
  std::vector<std::shared_ptr<Stream>> busy;
  std::map<const void*, std::unique_ptr<Event>> events;
  std::map<std::string, int> faults;
  Clock::duration delay = std::chrono::milliseconds(2);
  Counters counters;
  int copies_pending = 0;
};

inline thread_local int current_device = 0;

Gpu& gpu();
/// The GPUs that CUDA_VISIBLE_DEVICES leaves, by their physical numbers.
std::vector<int> visible_gpus();
cudaError_t start();

std::shared_ptr<Stream> stream_of(cudaStream_t handle);
Event& event_of(cudaEvent_t handle);
/// Asks for the work before a mark. False if it has been asked for already.
bool want(const Mark& mark);
void wait_for(const Mark& mark);
inline bool nothing() { return true; }

/// The start of the allocation that holds an address, and the allocation; or nulls.
std::pair<const std::byte*, const Block*> block_of(const void* data);
void* allocate(std::size_t bytes, int device);
cudaError_t release(void* data);
std::byte* require_view(const void* data, std::size_t bytes);

// Every entry point that needs a context goes through here.
template <class Body>
cudaError_t call(const char* name, const Body& body) {
  if (gpu().owner != 0 && gpu().owner != ::getpid()) return cudaErrorInitializationError;
  const auto guard = lock();
  if (const cudaError_t error = start(); error != cudaSuccess) return error;
  if (const int code = injected(name); code != 0) return static_cast<cudaError_t>(code);
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return body();
  }
}

}  // namespace standin
