// Starts the simulated GPUs and their threads, and holds the controls that tests have over them.
#include "cuda_standin/machine.hpp"

#include <cctype>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace standin {
namespace {

struct Callbacks {
  std::deque<std::function<void()>> queue;
  std::condition_variable_any posted;
  bool has_thread = false;
};

Callbacks& callbacks() {
  static auto* const instance = new Callbacks;
  return *instance;
}

void run_callbacks() {
  in_callback = true;
  for (;;) {
    auto guard = lock();
    callbacks().posted.wait(guard, [] { return !callbacks().queue.empty(); });
    const std::function<void()> function = std::move(callbacks().queue.front());
    callbacks().queue.pop_front();
    guard.unlock();
    function();
  }
}

}  // namespace

// Never destroyed, because its threads run until the process ends.
Gpu& gpu() {
  static Gpu* const instance = new Gpu;
  return *instance;
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(gpu().mutex); }

std::vector<int> visible_gpus() {
  const int installed = number_from("STANDIN_GPUS", 8);
  std::vector<int> visible;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    for (char* end = nullptr;; list = *end == ',' ? end + 1 : end) {
      // The UUID of GPU 3 is "GPU-3".
      if (std::string_view(list).starts_with("GPU-")) list += 4;
      if (std::isdigit(*list) == 0) break;
      const auto gpu = static_cast<int>(std::strtol(list, &end, 10));
      if (gpu >= installed) break;
      visible.push_back(gpu);
    }
  } else {
    for (int gpu = 0; gpu < installed; ++gpu) visible.push_back(gpu);
  }
  return visible;
}

cudaError_t start() {
  if (gpu().owner == 0) {
    if (number_from("STANDIN_DRIVER", CUDART_VERSION) < CUDART_VERSION / 1000 * 1000) {
      return cudaErrorInsufficientDriver;
    }
    gpu().owner = ::getpid();
    gpu().count = static_cast<int>(visible_gpus().size());
    gpu().strict = number_from("STANDIN_STRICT", 1) != 0;
    gpu().counters.started = true;
    start_thread(run_in_background);
    std::atexit([] {
      const auto guard = lock();
      gpu().unloaded = true;
    });
  }
  if (gpu().unloaded) return cudaErrorCudartUnloading;
  return gpu().count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

void start_thread(void (*body)()) {
  std::thread([body] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    body();
  }).detach();
}

void call_back(std::function<void()> function) {
  const auto guard = lock();
  if (!std::exchange(callbacks().has_thread, true)) start_thread(run_callbacks);
  callbacks().queue.push_back(std::move(function));
  callbacks().posted.notify_one();
}

void set_delay(std::chrono::milliseconds delay) {
  const auto guard = lock();
  gpu().delay = delay;
  gpu().wake.notify_one();
}

void set_wait_for_rival(std::chrono::milliseconds wait) {
  const auto guard = lock();
  gpu().wait_for_rival = wait;
}

void set_memory(std::size_t bytes) {
  const auto guard = lock();
  gpu().memory = bytes;
}

void inject(const std::string& function, int code) {
  const auto guard = lock();
  gpu().faults[function] = code;
}

int injected(const char* function) {
  const auto guard = lock();
  if (gpu().faults.empty()) return 0;
  const auto fault = gpu().faults.extract(function);
  return fault ? fault.mapped() : 0;
}

Counters& mutable_counters() { return gpu().counters; }

Counters counters() {
  const auto guard = lock();
  return gpu().counters;
}

int number_from(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? static_cast<int>(std::strtol(value, nullptr, 10)) : otherwise;
}

void violation(const std::string& rule) {
  std::fprintf(stderr, "CUDA stand-in: %s\n", rule.c_str());
  std::abort();
}

}  // namespace standin
