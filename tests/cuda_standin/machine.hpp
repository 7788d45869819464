// The state of the simulated GPUs, which only the stand-in's libcudart sees.
#pragma once

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_standin/gpu.hpp"

namespace standin {

using Clock = std::chrono::steady_clock;

/// An NCCL kernel's need to have the GPU to itself.
struct Claim {
  Precedence precedence;
  std::uint64_t number;           // Counts launches.
  std::shared_ptr<Claim> behind;  // That of the newest NCCL kernel that must end first.
  bool done = false;
};

struct Task {
  std::function<bool()> step;
  std::vector<Mark> after;
  Clock::time_point enqueued;
  bool is_copy = false;
  std::shared_ptr<Claim> claim{};
};

struct Capture;

struct Stream {
  int device = 0;
  bool blocking = true;  // Whether it is ordered with the legacy default stream.
  bool legacy = false;
  std::deque<Task> tasks{};
  std::uint64_t finished = 0;
  std::uint64_t wanted = 0;
  int claims = 0;                   // How many of the tasks have one.
  std::shared_ptr<Claim> behind{};  // That of the newest NCCL kernel before the stream's end.
  std::shared_ptr<Capture> capture{};
  std::size_t last_node = 0;  // The stream's end in the graph that it is capturing.
};

struct Event {
  int device = 0;
  Mark mark{};
  std::shared_ptr<Capture> capture{};  // Is set if the event was last recorded in a capture.
  std::size_t node = 0;
};

struct Node {
  Kernel kernel{};
  std::optional<std::size_t> previous{};  // The node before it on the stream that captured it.
  std::optional<std::size_t> awaited{};   // A node that it waits for through an event.
  std::shared_ptr<Event> external_wait{};
  std::shared_ptr<Event> external_record{};
};

struct Graph {
  int device = 0;
  std::vector<Node> nodes{};  // In the order of their capture. The first is an empty root.
  std::vector<std::shared_ptr<void>> user_objects{};
};

struct Capture {
  std::uint64_t id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  std::shared_ptr<Graph> graph;                  // Null once the capture has ended.
  std::vector<std::shared_ptr<Stream>> streams;  // The first began the capture.
  bool invalidated = false;
};

struct Block {
  std::byte* backing;
  std::size_t bytes;
  int device;  // -1 for pinned memory.
};

struct Gpu {
  std::recursive_mutex mutex;
  pid_t owner = 0;
  int count = 0;
  bool unloaded = false;
  std::map<std::string, int> faults;
  Counters counters;

  std::size_t memory = std::size_t{80} << 30U;
  std::map<int, std::size_t> memory_used;
  std::map<const std::byte*, Block> blocks;

  std::map<const void*, std::shared_ptr<Stream>> streams;
  std::map<int, std::shared_ptr<Stream>> legacy_streams;
  std::map<const void*, std::shared_ptr<Event>> events;
  std::map<const void*, std::shared_ptr<Graph>> graphs;
  std::vector<std::shared_ptr<Capture>> captures;  // Those that have not ended.

  bool strict = true;
  Clock::duration delay = std::chrono::milliseconds(2);
  Clock::duration wait_for_rival{};
  std::vector<std::shared_ptr<Stream>> busy;
  std::map<int, std::shared_ptr<Claim>> holders;  // The running NCCL kernel of each GPU.
  std::uint64_t claims = 0;
  int copies_pending = 0;
  std::condition_variable_any wake;
  bool resting = false;  // Whether the background thread waits for `wake`.
};

inline thread_local int current_device = 0;
inline thread_local cudaError_t last_error = cudaSuccess;
inline thread_local bool in_callback = false;

// In machine.cpp.
Gpu& gpu();
cudaError_t start();
/// Starts a thread that takes no signals, and runs until the process ends.
void start_thread(void (*body)());
/// Runs a host function soon, on CUDA's own thread and without the lock.
void call_back(std::function<void()> function);

// In scheduler.cpp.
void run_in_background();
Mark end_of(const std::shared_ptr<Stream>& stream);
/// Enqueues a kernel that also waits for `after`, whatever is being captured. Returns its end.
Mark enqueue(const std::shared_ptr<Stream>& stream, const Mark& after = {}, Kernel kernel = {});
/// The caller must not hold the lock.
void wait_for(const Mark& mark);

// In capture.cpp. Each returns the error for a broken rule, and then invalidates the capture.
cudaError_t record(const std::shared_ptr<Event>& event, const std::shared_ptr<Stream>& stream,
                   bool external);
cudaError_t await(const std::shared_ptr<Event>& event, const std::shared_ptr<Stream>& stream,
                  bool external);
/// For a call that CUDA's manual calls "potentially unsafe", which the thread's mode may forbid.
cudaError_t check_unsafe_call();
/// For a call that needs a stream, an event or the current GPU to be outside any capture.
cudaError_t check_uncaptured(const Stream& stream);
cudaError_t check_uncaptured(const Event& event);
cudaError_t check_device_uncaptured();

/// The object behind a handle. `what` names its kind.
template <class Objects>
auto& find_object(Objects& objects, const void* handle, const char* what) {
  const auto found = objects.find(handle);
  if (found == objects.end()) violation(std::string(what) + " was used that does not exist");
  return found->second;
}

/// Keeps an error for cudaGetLastError.
inline cudaError_t noted(cudaError_t error) {
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

/// Every entry point that needs a context goes through here.
template <class Body>
cudaError_t call(const char* name, const Body& body) {
  if (gpu().owner != 0 && gpu().owner != ::getpid()) return noted(cudaErrorInitializationError);
  if (in_callback) violation("a host function or the destructor of a user object called CUDA");
  const auto guard = lock();
  if (const cudaError_t error = start(); error != cudaSuccess) return noted(error);
  if (const int code = injected(name); code != 0) return noted(static_cast<cudaError_t>(code));
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
    return cudaSuccess;
  } else {
    return noted(body());
  }
}

}  // namespace standin
