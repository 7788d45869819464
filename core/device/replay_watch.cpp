#include "device/replay_watch.hpp"

#include <algorithm>
#include <vector>

namespace cohort::detail {
namespace {

// The bytes of a marker. The device sets both, and the host clears the second.
constexpr std::size_t is_running_byte = 0;
constexpr std::size_t has_ended_byte = 1;

// The watchdog must see a gap between two showings of a call, or it would add up their times.
constexpr int polls_before_showing = 15;

// The device writes these bytes whenever it likes, as it does to any pinned memory.
__attribute__((no_sanitize("thread"))) bool read_flag(const volatile std::byte* flag) {
  return *flag != std::byte{0};
}
__attribute__((no_sanitize("thread"))) void clear_flag(volatile std::byte* flag) {
  *flag = std::byte{0};
}

// Markers are never freed, since a graph may outlive the scope.
ReplayWatch::Marker new_marker(const DeviceRuntime& runtime) {
  constexpr std::size_t page_bytes = 4096;
  struct Page {
    DeviceRuntime runtime;
    DeviceRuntime::Owned states = runtime.new_pinned_memory(page_bytes);
    DeviceRuntime::Owned constants = runtime.new_memory(2);
    std::size_t used = 2;
  };
  static std::mutex mutex;
  static auto* const pages = new std::vector<Page>;

  const std::lock_guard lock(mutex);
  if (pages->empty() || pages->back().runtime != runtime || pages->back().used == page_bytes) {
    Page page{runtime};
    auto* bytes = static_cast<std::byte*>(page.states.get());
    std::fill_n(bytes, page_bytes, std::byte{0});
    bytes[1] = std::byte{1};
    const DeviceRuntime::Owned stream = runtime.new_stream();
    runtime.copy_to_device(page.constants.get(), bytes, 2, stream.get());
    runtime.synchronize(runtime.new_event(), stream.get());
    pages->push_back(std::move(page));
  }
  Page& page = pages->back();
  return {static_cast<std::byte*>(page.states.get()) + std::exchange(page.used, page.used + 2),
          static_cast<const std::byte*>(page.constants.get())};
}

}  // namespace

// The constants are 0 and 1.
void ReplayWatch::Marker::begin(const DeviceRuntime& runtime, void* stream) const {
  runtime.copy_to_host(state + is_running_byte, constants + 1, 1, stream);
}

void ReplayWatch::Marker::end(const DeviceRuntime& runtime, void* stream) const {
  runtime.copy_to_host(state, constants, 2, stream);
}

ReplayWatch::Marker ReplayWatch::marker_for(const DeviceRuntime& runtime, const Recorder& queue,
                                            const Request& request, Seconds timeout) {
  const Key key{&queue,
                request.options.file,
                request.options.line,
                request.signature.count,
                request.signature.operation,
                timeout.count()};
  std::unique_lock lock(mutex_);
  if (const auto found = calls_.find(key); found != calls_.end()) return found->second.marker;
  lock.unlock();
  const Marker marker = new_marker(runtime);
  lock.lock();
  Call& call = calls_[key];
  call.marker = marker;
  call.number = request.signature.sequence;
  call.signature = request.signature;
  call.options = request.options;
  call.timeout = timeout;
  call.queue = &queue;
  return marker;
}

void ReplayWatch::show(Call& call) {
  if (call.recorder == nullptr) {
    call.recorder = std::make_unique<Recorder>(call.queue);
    call.watched = watchdog_.watch(*call.recorder);
  }
  if (call.recorder->in_progress() != 0) return;
  call.recorder->skip_to(call.number);
  call.recorder->enter(call.signature, call.options, call.timeout);
}

void ReplayWatch::poll() {
  const std::lock_guard lock(mutex_);
  for (auto& [key, call] : calls_) {
    const bool has_ended = read_flag(call.marker.state + has_ended_byte);
    if (has_ended) clear_flag(call.marker.state + has_ended_byte);
    if (!has_ended && read_flag(call.marker.state + is_running_byte)) {
      if (++call.still_polls >= polls_before_showing) show(call);
    } else if (std::exchange(call.still_polls, 0) >= polls_before_showing) {
      call.recorder->finish();
    }
  }
}

const Recorder* ReplayWatch::stuck_call() {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, call] : calls_) {
    if (call.still_polls >= polls_before_showing) return call.recorder.get();
  }
  return nullptr;
}

bool ReplayWatch::is_replaying() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(calls_, [](const auto& entry) {
    return read_flag(entry.second.marker.state + is_running_byte);
  });
}

void ReplayWatch::hide() {
  const std::lock_guard lock(mutex_);
  for (auto& [key, call] : calls_) call.watched = nullptr;
}

}  // namespace cohort::detail
