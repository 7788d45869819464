// One communicator's calls that involve a GPU: those on device buffers, and all calls on a
// stream-ordered backend. It chooses between the backend and staging, and orders them with streams.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "device/backlog.hpp"
#include "device/gpu.hpp"
#include "group/lane.hpp"
#include "host/engine.hpp"

namespace cohort::detail {

/// For a request that has been validated.
inline bool is_on_device(const Request& request) {
  return request.in.device().kind != Device::Kind::cpu;
}

/// It touches CUDA only once a call needs it.
class DeviceCalls {
 public:
  DeviceCalls(const Transport& transport, Engine& engine);
  DeviceCalls(const DeviceCalls&) = delete;
  DeviceCalls& operator=(const DeviceCalls&) = delete;
  ~DeviceCalls();

  [[nodiscard]] bool is_needed_for(const Request& request) const {
    return stream_ordered_ || is_on_device(request);
  }

  // On the caller's thread, for device buffers. `owner` keeps this object alive.

  /// Throws an `Error` for a buffer or stream that cannot be used, and marks the signature.
  void admit(Request& request) const;
  void call(Lane& lane, Request& request);
  Work call_async(Lane& lane, Request& request, std::shared_ptr<void> owner);
  /// The lanes are null if this rank sends to itself. With `blocking`, the call has had its effect
  /// on return, and the result is empty.
  Work send_recv(Lane* sending, Request& send, Lane* receiving, Request& recv, bool blocking,
                 std::shared_ptr<void> owner);

  /// On the lane's thread, for a request that `is_needed_for`.
  void perform(Recorder& channel, Request& request, std::int64_t timeout_ns);

  /// Once the lanes are closed: waits for enqueued calls.
  void close() noexcept;

 private:
  friend class DeviceWork;

  [[nodiscard]] bool only_enqueues(const Request& request) const;
  DeviceWork* new_work(Request& request);
  void recycle(DeviceWork* work) noexcept;
  void* side_stream(const Recorder& channel);
  void enqueue(Recorder& channel, const Request& request, std::int64_t timeout_ns);
  void run_blocking(Request request, bool compare, std::int64_t timeout_ns);

  const Transport& transport_;
  Engine& engine_;
  Job& job_;
  bool stream_ordered_;
  std::optional<Backlog> backlog_;

  std::mutex mutex_;
  std::vector<std::unique_ptr<DeviceWork>> works_;
  std::vector<DeviceWork*> spare_;
  std::map<const Recorder*, Gpu::Owned> side_streams_;
};

}  // namespace cohort::detail
