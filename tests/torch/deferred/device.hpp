// A device for tests, whose streams run their tasks on one thread of the host. A test can pause it,
// enqueue work, and then choose the stream that runs last, so a missing wait always shows.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace cohort::test::deferred {

using Task = std::function<void()>;
struct Stream;

/// A position in a stream.
struct Event {
  const Stream* stream = nullptr;
  std::uint64_t position = 0;
  std::uint64_t capture = 0;  ///< The number of the graph that the stream was recording, or 0.
};

struct Stream {
  std::deque<std::pair<Event, Task>> tasks;  ///< Each runs after its event.
  std::uint64_t finished = 0;
  std::uint64_t capture = 0;
};

/// Its methods take a stream's handle, which is the address of a `Stream`, or null for the first.
class Machine {
 public:
  /// The streams that libtorch knows. They are served before those that cohort makes.
  static constexpr int pool_size = 3;

  /// The first use starts the thread, so it must come after the fork.
  static Machine& get() {
    static auto* const machine = new Machine;
    return *machine;
  }

  void* pool_stream(std::int64_t id) {
    const std::lock_guard lock(mutex_);
    return id == 0 ? nullptr : &streams_.at(id);
  }

  void* new_stream() {
    const std::lock_guard lock(mutex_);
    return &streams_.emplace_back();
  }

  void enqueue(void* handle, Task task) {
    const std::lock_guard lock(mutex_);
    if (capture_in(handle) != 0) return graph_.push_back(std::move(task));
    stream(handle).tasks.emplace_back(Event{}, std::move(task));
    changed_.notify_all();
  }

  Event record(void* handle) {
    const std::lock_guard lock(mutex_);
    const Stream& from = stream(handle);
    return {&from, from.finished + from.tasks.size(), capture_in(handle)};
  }

  /// As in CUDA, a stream joins a capture by waiting for one of its events.
  void order(const Event& event, void* handle) {
    const std::lock_guard lock(mutex_);
    if (event.capture != 0 && event.capture == capture_) {
      stream(handle).capture = capture_;
      return;
    }
    if (event.capture != 0 || capture_in(handle) != 0)
      throw std::runtime_error("a wait crosses the edge of a capture");
    stream(handle).tasks.emplace_back(event, [] {});
    changed_.notify_all();
  }

  bool has_passed(const Event& event) {
    const std::lock_guard lock(mutex_);
    if (event.capture != 0) throw std::runtime_error("the host has asked for a captured event");
    return is_past(event);
  }

  /// Blocks the host. That is counted, and ends a pause.
  void wait(const Event& event) {
    std::unique_lock lock(mutex_);
    if (capture_ != 0) throw std::runtime_error("the host has waited during a capture");
    ++host_waits_;
    is_paused_ = false;
    changed_.notify_all();
    changed_.wait(lock, [&] { return is_past(event); });
    if (!error_.empty()) throw std::runtime_error("a task has failed: " + error_);
  }

  /// Lets all streams finish, and then runs nothing until `resume`.
  void pause() {
    std::unique_lock lock(mutex_);
    wait_until_idle(lock);
    is_paused_ = true;
    host_waits_ = 0;
  }

  /// Runs all tasks, and those of the stream `last` only when no other can run. Returns how often
  /// the host has waited since `pause`.
  int resume(void* last) {
    std::unique_lock lock(mutex_);
    last_ = &stream(last);
    wait_until_idle(lock);
    return host_waits_;
  }

  /// Records what `body` enqueues on the stream, and on those that join it, instead of running it.
  std::vector<Task> capture(void* handle, const std::function<void()>& body) {
    const auto set_capture = [&](std::uint64_t number) {
      const std::lock_guard lock(mutex_);
      stream(handle).capture = capture_ = number;
      return std::exchange(graph_, {});
    };
    set_capture(++captures_);
    try {
      body();
    } catch (...) {
      set_capture(0);
      throw;
    }
    return set_capture(0);
  }

  std::uint64_t capture_of(void* handle) {
    const std::lock_guard lock(mutex_);
    return capture_in(handle);
  }

 private:
  Machine() {
    std::thread([this] { serve(); }).detach();
  }

  Stream& stream(void* handle) {
    return handle == nullptr ? streams_.front() : *static_cast<Stream*>(handle);
  }
  std::uint64_t capture_in(void* handle) {
    return stream(handle).capture == capture_ ? capture_ : 0;
  }
  static bool is_past(const Event& event) {
    return event.stream == nullptr || event.stream->finished >= event.position;
  }

  void wait_until_idle(std::unique_lock<std::mutex>& lock) {
    is_paused_ = false;
    changed_.notify_all();
    changed_.wait(lock, [&] {
      return std::ranges::all_of(streams_, [](const Stream& each) { return each.tasks.empty(); });
    });
  }

  Stream* next_to_run() {
    Stream* found = nullptr;
    for (Stream& each : streams_) {
      if (is_paused_ || each.tasks.empty() || !is_past(each.tasks.front().first)) continue;
      if (found == nullptr || found == last_) found = &each;
    }
    return found;
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      Stream* next = nullptr;
      changed_.wait(lock, [&] { return (next = next_to_run()) != nullptr; });
      std::string error;
      Task task = std::move(next->tasks.front().second);
      lock.unlock();
      try {
        std::exchange(task, nullptr)();
      } catch (const std::exception& failure) {
        error = failure.what();
      }
      lock.lock();
      if (error_.empty()) error_ = error;
      next->tasks.pop_front();
      ++next->finished;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Stream> streams_ = std::deque<Stream>(pool_size);
  const Stream* last_ = nullptr;
  bool is_paused_ = false;
  int host_waits_ = 0;
  std::string error_;
  std::uint64_t captures_ = 0;
  std::uint64_t capture_ = 0;
  std::vector<Task> graph_;
};

}  // namespace cohort::test::deferred
