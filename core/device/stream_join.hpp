// Lets one call wait for work that was put on several streams, by several threads.
#pragma once

#include <vector>

#include "device/device_runtime.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

/// One thread at a time may use it. It keeps its events, so a steady state creates none.
class StreamJoin {
 public:
  explicit StreamJoin(const DeviceRuntime& runtime) : runtime_(runtime) {}

  /// Notes the work that is on the stream now.
  void add(void* stream);

  /// Returns a stream that is behind the noted work and the work on `stream`, and forgets the
  /// notes. It is `stream` itself if that covers them, and otherwise one of its own, so that the
  /// application's streams never wait for each other.
  [[nodiscard]] void* behind_all(void* stream);

 private:
  /// A handle may mean another stream on each thread, so the thread is part of a stream's name.
  struct Source {
    void* stream;
    pid_t thread;  ///< Unlike a `std::thread::id`, it is not reused as soon as the thread ends.
    DeviceRuntime::Owned event;

    [[nodiscard]] bool is(void* handle) const {
      return stream == handle && thread == this_thread_id();
    }
  };

  DeviceRuntime runtime_;
  std::vector<Source> sources_;
  std::size_t used_ = 0;
  DeviceRuntime::Owned own_stream_;
};

}  // namespace cohort::detail
