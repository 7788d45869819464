// The interface between a group, which orders calls, and whatever carries them out. There are three
// executors: HostExecutor here, and StagedExecutor and StreamExecutor in the device layer.
#pragma once

#include <cstdint>
#include <memory>

#include "call/request.hpp"
#include "health/recorder.hpp"
#include "host/envelope.hpp"

namespace cohort::detail {

/// The part of a call on device buffers that the device does. It may go on after `Executor::run`
/// has returned, and these methods are for that time.
class DeviceWork {
 public:
  struct Release {
    void operator()(DeviceWork* work) const noexcept { work->release(); }
  };
  using Ptr = std::unique_ptr<DeviceWork, Release>;

  /// Blocks the host until the device has finished. Throws the job's failure.
  virtual void wait() = 0;
  /// Whether `wait` would return or throw at once.
  virtual bool done() = 0;
  /// Makes later work on `stream` run after this call, without blocking the host.
  virtual void order_stream(void* stream) = 0;

 protected:
  ~DeviceWork() = default;
  virtual void release() noexcept = 0;
};

/// How to run one request.
struct Execution {
  std::int64_t timeout_ns = 0;
  bool compares = false;              ///< Whether the ranks compare their arguments first.
  Recorder* recorder = nullptr;       ///< Of the call's queue. Only StreamExecutor needs it.
  DeviceWork* device_work = nullptr;  ///< What `accept` returned.
  SenderFile* sender_file = nullptr;  ///< Of the call's queue. A transfer that compares needs it.
};

class Executor {
 public:
  /// Runs on the caller's thread, after validation and before the call is queued. Throws `Error`
  /// for buffers or a stream that cannot be used. Returns null if the call needs no `DeviceWork`.
  virtual DeviceWork::Ptr accept(Request& /*request*/, bool /*is_blocking*/) { return nullptr; }

  /// Whether `run` only puts the call on a device, where calls must arrive in the order in which
  /// the application has made them. It must then run on the caller's thread.
  [[nodiscard]] virtual bool is_in_launch_order(const Request& /*request*/) const { return false; }

  /// Carries out an accepted request, on whichever thread has its queue's turn. Collectives come
  /// one at a time. Transfers of different queues may run beside each other and beside a
  /// collective. Throws `SignatureMismatch`, `MismatchError`, `BackendFailure` or the job's
  /// failure.
  virtual void run(const Request& request, const Execution& execution) = 0;

  /// Carries out a send_recv from this rank to itself, in place of `accept` and `run`.
  virtual DeviceWork::Ptr copy_locally(Request& send, Request& recv) = 0;

 protected:
  ~Executor() = default;
};

}  // namespace cohort::detail
