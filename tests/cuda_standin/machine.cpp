#include "cuda_standin/machine.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

namespace standin {

using namespace std::chrono_literals;

// Never destroyed, because its thread runs until the process ends.
Gpu& gpu() {
  static Gpu* const instance = new Gpu;
  return *instance;
}

static bool is_done(const Mark& mark) {
  return !mark.stream || mark.stream->finished >= mark.position;
}

bool want(const Mark& mark) {
  if (!mark.stream || mark.stream->wanted >= mark.position) return false;
  mark.stream->wanted = mark.position;
  return true;
}

static bool advance(Stream& stream) {
  bool moved = false;
  while (stream.finished < stream.wanted) {
    const Task& task = stream.tasks.front();
    for (const Mark& mark : task.after) moved |= want(mark);
    if (!std::all_of(task.after.begin(), task.after.end(), is_done) || !task.step()) break;
    stream.tasks.pop_front();
    ++stream.finished;
    moved = true;
  }
  return moved;
}

// The newest stream goes first, so that the order of the calls hides no missing wait.
static void run_wanted_work() {
  auto& busy = gpu().busy;
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto stream = busy.rbegin(); stream != busy.rend(); ++stream) moved |= advance(**stream);
  }
  std::erase_if(busy, [](const auto& stream) { return stream->tasks.empty(); });
}

static void run_in_background() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (;; std::this_thread::sleep_for(300us)) {
    auto guard = lock();
    gpu().wake.wait(guard, [] { return !gpu().busy.empty(); });
    for (const auto& stream : gpu().busy) {
      if (Clock::now() - stream->tasks.front().enqueued > gpu().delay)
        want({stream, stream->end()});
    }
    run_wanted_work();
  }
}

std::vector<int> visible_gpus() {
  const int installed = number_from("STANDIN_GPUS", 8);
  std::vector<int> visible;
  if (const char* list = std::getenv("CUDA_VISIBLE_DEVICES")) {
    for (char* end = nullptr; std::isdigit(*list) != 0; list = *end == ',' ? end + 1 : end) {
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
    gpu().counters.started = true;
    std::thread(run_in_background).detach();
    std::atexit([] {
      const auto guard = lock();
      gpu().unloaded = true;
    });
  }
  if (gpu().unloaded) return cudaErrorCudartUnloading;
  return gpu().count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

std::shared_ptr<Stream> stream_of(cudaStream_t handle) {
  thread_local std::map<int, std::shared_ptr<Stream>> own_streams;
  if (handle == nullptr || handle == cudaStreamLegacy || handle == cudaStreamPerThread) {
    auto& stream =
        (handle == cudaStreamPerThread ? own_streams : gpu().default_streams)[current_device];
    if (!stream) stream = std::make_shared<Stream>(Stream{.device = current_device});
    return stream;
  }
  const auto found = gpu().streams.find(handle);
  if (found == gpu().streams.end()) violation("a stream was used that does not exist");
  return found->second;
}

Event& event_of(cudaEvent_t handle) {
  const auto found = gpu().events.find(handle);
  if (found == gpu().events.end()) violation("an event was used that does not exist");
  return *found->second;
}

std::pair<const std::byte*, const Block*> block_of(const void* data) {
  const auto* address = static_cast<const std::byte*>(data);
  auto found = gpu().blocks.upper_bound(address);
  if (found == gpu().blocks.begin()) return {};
  --found;
  if (address >= found->first + found->second.bytes) return {};
  return {found->first, &found->second};
}

void wait_for(const Mark& mark) {
  for (int tries = 0; !has_passed(mark); ++tries) {
    if (tries < 200) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(100us);
    }
  }
}

static std::byte* map(std::size_t bytes, int protection) {
  void* data =
      ::mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) violation("out of memory");
  return static_cast<std::byte*>(data);
}

void* allocate(std::size_t bytes, int device) {
  if (bytes == 0) return nullptr;
  std::byte* backing = map(bytes, PROT_READ | PROT_WRITE);
  std::memset(backing, poison, bytes);
  std::byte* address = device < 0 ? backing : map(bytes, PROT_NONE);
  gpu().blocks[address] = {backing, bytes, device};
  ++gpu().counters.created;
  return address;
}

cudaError_t release(void* data) {
  if (data == nullptr) return cudaSuccess;
  if (const cudaError_t error = cudaDeviceSynchronize(); error != cudaSuccess) return error;
  const auto guard = lock();
  const auto block = gpu().blocks.extract(static_cast<std::byte*>(data));
  if (!block) violation("memory was freed that is not allocated");
  ::munmap(block.mapped().backing, block.mapped().bytes);
  if (block.mapped().device >= 0) ::munmap(data, block.mapped().bytes);
  return cudaSuccess;
}

std::byte* require_view(const void* data, std::size_t bytes) {
  std::byte* found = view(data, bytes);
  if (found == nullptr) violation("an asynchronous copy reaches beyond device or pinned memory");
  return found;
}

std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(gpu().mutex); }

Mark launch_after(cudaStream_t handle, const Mark& after, std::function<bool()> kernel) {
  const auto guard = lock();
  const auto stream = stream_of(handle);
  Task task{std::move(kernel), {after}, Clock::now()};
  const auto default_stream = gpu().default_streams[stream->device];
  for (const auto& other : gpu().busy) {
    const bool both_block = stream->blocking && other->blocking && stream->device == other->device;
    if (both_block && (stream == default_stream) != (other == default_stream)) {
      task.after.push_back({other, other->end()});
    }
  }
  if (stream->tasks.empty()) gpu().busy.push_back(stream);
  stream->tasks.push_back(std::move(task));
  gpu().wake.notify_one();
  return {stream, stream->end()};
}

void launch(cudaStream_t stream, std::function<bool()> kernel) {
  launch_after(stream, {}, std::move(kernel));
}

bool has_passed(const Mark& mark) {
  const auto guard = lock();
  if (!is_done(mark) && !want(mark)) run_wanted_work();
  return is_done(mark);
}

std::byte* view(const void* data, std::size_t bytes) {
  const auto guard = lock();
  const auto [start, block] = block_of(data);
  if (block == nullptr) return nullptr;
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(data) - start);
  return offset + bytes <= block->bytes ? block->backing + offset : nullptr;
}

int device_of(const void* data) {
  const auto guard = lock();
  const Block* block = block_of(data).second;
  return block != nullptr ? block->device : -1;
}

int device_of(cudaStream_t stream) {
  const auto guard = lock();
  return stream_of(stream)->device;
}

void set_delay(std::chrono::milliseconds delay) {
  const auto guard = lock();
  gpu().delay = delay;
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
