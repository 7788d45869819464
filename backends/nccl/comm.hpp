#pragma once

#include <nccl.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "cohort/host.hpp"

namespace cohort::nccl {

/// Throws unless `result` is success or "in progress".
void check(ncclResult_t result, const char* call);

/// Owns one non-blocking NCCL communicator, and lets one thread at a time into it. Every wait ends
/// on `abort`, which is how core's deadlines reach it.
class Comm {
 public:
  Comm(const Host& host, int device) noexcept : host_(host), device_(device) {}
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  /// Collective among the ranks that pass the same store key. Does nothing the second time.
  void connect(const std::string& key, int rank, int size);

  /// Runs `calls(ncclComm_t)` as one NCCL group, and returns once the work is on its stream.
  template <class Calls>
  void enqueue(const Calls& calls) {
    const auto lock = enter();
    check(ncclGroupStart(), "ncclGroupStart");
    try {
      calls(comm_);
    } catch (...) {
      // A group left open would swallow this thread's later calls.
      static_cast<void>(ncclGroupEnd());
      throw;
    }
    settle(ncclGroupEnd(), "ncclGroupEnd");
  }

  /// Runs `call(ncclComm_t)`, which puts nothing on a stream.
  template <class Call>
  void with_handle(const Call& call) {
    const auto lock = enter();
    call(comm_);
  }

  /// Throws if NCCL has failed in the background.
  void poll();

  /// The clean end. Freeing waits for the other ranks on this node, which may drop a group much
  /// later, so a thread does it. That thread holds `token` until it is done.
  void close(std::shared_ptr<void> token);

  /// Returns at once. Work on the GPU and calls on other threads end soon after.
  void abort() noexcept;

 private:
  std::unique_lock<std::mutex> enter();
  void throw_if_aborted() const;
  void settle(ncclResult_t result, const char* call);
  void discard() noexcept;

  Host host_;
  int device_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::atomic<bool> aborted_ = false;
  std::thread aborter_;
};

}  // namespace cohort::nccl
