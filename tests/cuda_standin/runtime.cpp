// The stand-in's libcudart.
#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>
#pragma GCC visibility pop
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "cuda_standin/gpu.hpp"

namespace standin {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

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

namespace {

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
  std::map<const std::byte*, Block> blocks;
  std::map<const void*, std::shared_ptr<Stream>> streams;
  std::map<int, std::shared_ptr<Stream>> default_streams;
  std::vector<std::shared_ptr<Stream>> busy;
  std::map<const void*, std::unique_ptr<Event>> events;
  std::map<std::string, int> faults;
  Clock::duration delay = 2ms;
  Counters counters;
  int copies_pending = 0;
};

// Never destroyed, because its thread runs until the process ends.
Gpu& gpu() {
  static Gpu* const instance = new Gpu;
  return *instance;
}

thread_local int current_device = 0;

bool is_done(const Mark& mark) { return !mark.stream || mark.stream->finished >= mark.position; }

bool want(const Mark& mark) {
  if (!mark.stream || mark.stream->wanted >= mark.position) return false;
  mark.stream->wanted = mark.position;
  return true;
}

bool advance(Stream& stream) {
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
void run_wanted_work() {
  auto& busy = gpu().busy;
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto stream = busy.rbegin(); stream != busy.rend(); ++stream) moved |= advance(**stream);
  }
  std::erase_if(busy, [](const auto& stream) { return stream->tasks.empty(); });
}

void run_in_background() {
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

// The GPUs that CUDA_VISIBLE_DEVICES leaves, by their physical numbers.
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
  }
  return gpu().count == 0 ? cudaErrorNoDevice : cudaSuccess;
}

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

bool nothing() { return true; }

std::byte* map(std::size_t bytes, int protection) {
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

}  // namespace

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

using namespace standin;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInitializationError:
      return "initialization error";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    default:
      return "another error";
  }
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = number_from("STANDIN_DRIVER", CUDART_VERSION);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&] { *count = gpu().count; });
}

cudaError_t cudaGetDevice(int* device) {
  return call(__func__, [&] { *device = current_device; });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&] {
    if (device < 0 || device >= gpu().count) return cudaErrorInvalidDevice;
    current_device = device;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int len, int device) {
  return call(__func__,
              [&] { std::snprintf(pciBusId, len, "0000:%02X:00.0", visible_gpus().at(device)); });
}

cudaError_t cudaDeviceSynchronize() {
  std::vector<Mark> ends;
  const cudaError_t error = call(__func__, [&] {
    ++gpu().counters.device_syncs;
    for (const auto& stream : gpu().busy) ends.push_back({stream, stream->end()});
    for (const Mark& end : ends) want(end);
  });
  for (const Mark& end : ends) wait_for(end);
  return error;
}

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return call(__func__, [&] { *devPtr = allocate(size, current_device); });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] { *pHost = allocate(size, -1); });
}

cudaError_t cudaFree(void* devPtr) { return release(devPtr); }
cudaError_t cudaFreeHost(void* ptr) { return release(ptr); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return call(__func__, [&] {
    *attributes = {};
    if (const Block* block = block_of(ptr).second) {
      attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = block->device;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    if (count == 0) return;
    require_view(dst, count);
    require_view(src, count);
    Counters& counters = gpu().counters;
    ++counters.copies;
    counters.copies_in_flight = std::max(counters.copies_in_flight, ++gpu().copies_pending);
    launch(stream, [=] {
      std::memmove(require_view(dst, count), require_view(src, count), count);
      --gpu().copies_pending;
      return true;
    });
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  Mark copied;
  const cudaError_t error = call(__func__, [&] {
    const auto resolve = [&](const void* data) {
      return device_of(data) >= 0 ? require_view(data, count) : const_cast<void*>(data);
    };
    copied = launch_after(nullptr, {}, [to = resolve(dst), from = resolve(src), count] {
      if (count != 0) std::memmove(to, from, count);
      return true;
    });
  });
  wait_for(copied);
  return error;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  return call(__func__, [&] {
    if (leastPriority != nullptr) *leastPriority = 0;
    if (greatestPriority != nullptr) *greatestPriority = -5;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int /*priority*/) {
  return call(__func__, [&] {
    const auto stream = std::make_shared<Stream>(
        Stream{.device = current_device, .blocking = (flags & cudaStreamNonBlocking) == 0});
    gpu().streams[stream.get()] = stream;
    ++gpu().counters.created;
    *pStream = reinterpret_cast<cudaStream_t>(stream.get());
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { gpu().streams.erase(stream_of(stream).get()); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Mark end;
  const cudaError_t error = call(__func__, [&] { end = launch_after(stream, {}, nothing); });
  wait_for(end);
  return error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] { launch_after(stream, event_of(event).mark, nothing); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return call(__func__, [&] { stream_of(stream)->capturing = true; });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* pCaptureStatus) {
  return call(__func__, [&] {
    *pCaptureStatus =
        stream_of(stream)->capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] {
    auto made = std::make_unique<Event>(Event{.device = current_device});
    *event = reinterpret_cast<cudaEvent_t>(made.get());
    gpu().events[*event] = std::move(made);
    ++gpu().counters.created;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { gpu().events.erase(&event_of(event)); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&] {
    if (event_of(event).device != device_of(stream)) return cudaErrorInvalidResourceHandle;
    event_of(event).mark = launch_after(stream, {}, nothing);
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__,
              [&] { return has_passed(event_of(event).mark) ? cudaSuccess : cudaErrorNotReady; });
}
