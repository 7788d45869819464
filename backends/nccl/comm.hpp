// The owner of one NCCL communicator, from its creation to its clean end or its abort.
#pragma once

#include <nccl.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "cohort/host.hpp"

namespace cohort::nccl {

/// Throws `std::runtime_error`, naming `call`, unless `result` is ncclSuccess or ncclInProgress.
void check(ncclResult_t result, const char* call);

/// Owns one non-blocking NCCL communicator, and lets one thread at a time use it. Its waits have no
/// timeout of their own; they throw once `abort` is called, which core does at its timeout.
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
    const auto lock = lock_for_call();
    check(ncclGroupStart(), "ncclGroupStart");
    try {
      calls(comm_);
    } catch (...) {
      // If the NCCL group stayed open, this thread's later calls would join it and never start.
      static_cast<void>(ncclGroupEnd());
      throw;
    }
    wait_for(ncclGroupEnd(), "ncclGroupEnd");
  }

  /// Runs `call(ncclComm_t)`, which puts nothing on a stream.
  template <class Call>
  void with_handle(const Call& call) {
    const auto lock = lock_for_call();
    call(comm_);
  }

  /// Throws if NCCL has failed in the background.
  void poll();

  /// Finalizes the communicator after a job that has not failed. ncclCommDestroy waits for the
  /// other ranks on this node, which may drop a group much later, so a detached thread calls it.
  /// That thread holds `token` until it is done.
  void close(std::shared_ptr<void> token);

  /// Returns at once. Work on the GPU and calls on other threads end soon after.
  void abort() noexcept;

 private:
  // Takes the lock and makes the GPU current. Throws after an abort.
  std::unique_lock<std::mutex> lock_for_call();
  void throw_if_aborted() const;
  // Polls until the non-blocking call that returned `result` has finished. Throws if it fails.
  void wait_for(ncclResult_t result, const char* call);
  void abort_and_wait() noexcept;

  Host host_;
  int device_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::atomic<bool> aborted_ = false;
  std::thread abort_thread_;
};

}  // namespace cohort::nccl
