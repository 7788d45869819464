// The owner of NCCL communicators, from their creation to their clean end or their abort.
#pragma once

#include <nccl.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/nccl/library.hpp"
#include "backends/nccl/links.hpp"
#include "backends/nccl/live_graphs.hpp"
#include "cohort/host.hpp"

namespace cohort::nccl {

class Family;

/// One non-blocking NCCL communicator. Several instances of the backend may use it.
struct Comm {
  /// Null once it has ended. The family's lock guards it.
  ncclComm_t handle = nullptr;
  /// The error of the last call that could not be enqueued. The lock guards it too.
  std::string failed_call;
  std::shared_ptr<LiveGraphs> graphs;
  Links links;
  std::atomic<int> users = 1;
  /// The memory that is registered with it, which must not be freed before it has ended. The lock
  /// guards this while there is a handle.
  std::vector<std::shared_ptr<void>> registered;
};

/// One instance's use of a communicator, until `Family::close` or `Family::drop`.
struct Membership {
  std::shared_ptr<Family> family;
  std::shared_ptr<Comm> comm;
};

/// A communicator, called the root, and those that were split from it and share its connections,
/// streams and abort flag. One thread at a time may use them, and an abort ends them all.
///
/// A wait for other ranks throws once `abort` is called or the job has failed, which core brings
/// about at its timeout. The `host` of a method is that of the calling instance.
class Family : public std::enable_shared_from_this<Family> {
 public:
  explicit Family(int device) : device_(device) {}

  /// Collective on the world: makes the root of a new family.
  static Membership connect(const Host& host, int device, ncclConfig_t config);
  /// Collective on `parent`, with `skip_split`: makes the communicator of the group that `host`
  /// describes. It is the root of a new family unless NCCL shares resources with it.
  Membership split(const Host& host, Comm& parent);
  void skip_split(const Host& host, Comm& parent);
  /// A further use of a communicator. Not collective.
  Membership share(const std::shared_ptr<Comm>& comm);

  /// Runs `calls(ncclComm_t)`, and returns once the work is on its stream. Unless `as_group` is
  /// true, `calls` must make one NCCL call and return its result.
  template <class Calls>
  void enqueue(const Host& host, Comm& comm, bool as_group, const Calls& calls) {
    const auto lock = lock_for_call();
    try {
      as_group ? enqueue_group(host, comm, calls)
               : finish(&host, comm, calls(comm.handle), "an NCCL call");
    } catch (const std::runtime_error& error) {
      comm.failed_call = error.what();
      throw;
    }
  }

  /// Runs `call(ncclComm_t)`, which enqueues nothing, unless the communicator has ended.
  template <class Call>
  void if_open(const Comm& comm, const Call& call) {
    const std::lock_guard lock(mutex_);
    if (!is_aborted_ && comm.handle != nullptr) call(comm.handle);
  }

  /// Throws if NCCL has failed in the background.
  void poll(const Comm& comm);

  /// Ends a use in a job that has not failed, without waiting for other ranks. The family's last
  /// use starts its teardown.
  void close(const Host& host, Comm& comm);
  /// Ends a use after a failure. The family's last use aborts it.
  void drop(Comm& comm) noexcept;

  /// Returns at once. Work on the GPU and calls on other threads end soon after.
  void abort() noexcept;

  [[nodiscard]] int device() const noexcept { return device_; }

 private:
  using Deadline = std::optional<std::chrono::steady_clock::time_point>;

  // Takes the lock and makes the GPU current. Throws after an abort.
  std::unique_lock<std::mutex> lock_for_call();
  void throw_if_aborted() const;

  // The methods from here to `end_all` need the lock. `host` is null on a teardown thread.

  std::shared_ptr<Comm> add_comm();
  template <class Calls>
  void enqueue_group(const Host& host, Comm& comm, const Calls& calls) {
    check(ncclGroupStart(), "ncclGroupStart");
    try {
      calls(comm.handle);
    } catch (...) {
      // If the NCCL group stayed open, this thread's later calls would join it and never start.
      if (ncclGroupEnd() == ncclInProgress) finish(&host, comm, ncclInProgress, "ncclGroupEnd");
      throw;
    }
    finish(&host, comm, ncclGroupEnd(), "ncclGroupEnd");
  }
  void run_split(const Host& host, Comm& parent, int color, Comm& child);
  // Completes the non-blocking call that has returned `result`, and throws if it fails.
  void finish(const Host* host, Comm& comm, ncclResult_t result, const char* call,
              Deadline deadline = {});
  ncclResult_t wait_while_in_progress(const Host* host, const Comm& comm, Deadline deadline) const;
  void abandon_call(Comm& comm) noexcept;
  void finalize(const Host* host, Comm& comm);
  void destroy_unused_relatives(const Host* host);
  // Returns the root, which is finalized but not destroyed.
  ncclComm_t end_all(const Host* host);

  void end_after_graphs() noexcept;
  void abort_all() noexcept;

  const int device_;
  const int version_ = loaded_version();
  const std::shared_ptr<LiveGraphs> graphs_ = std::make_shared<LiveGraphs>();
  bool shares_with_children_ = false;
  std::atomic<int> users_ = 1;
  std::atomic<bool> is_aborted_ = false;

  std::mutex mutex_;                          // Guards the members below, and all NCCL calls.
  std::vector<std::shared_ptr<Comm>> comms_;  // The root is the first.
  Comm* in_progress_ = nullptr;               // The one whose call was abandoned.
  bool has_ended_ = false;                    // Whether `end_all` has succeeded.
};

}  // namespace cohort::nccl
