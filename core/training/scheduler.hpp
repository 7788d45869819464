// Runs the Coordinator's rounds, in which the ranks find the named operations that all of them have
// submitted, and then runs those operations. `PendingTensors` holds the logic of a round; this
// class adds the threads and the clock.
//
// A rank takes part in rounds only while it has something pending or has joined: nothing can become
// ready without it anyway, so an idle coordinator causes no traffic. One thread at a time drives
// the rounds. A thread that waits does so itself, since a background thread may have no core to run
// on.
#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "cohort/coordinator.hpp"
#include "group/group.hpp"
#include "os/deadline.hpp"
#include "training/exchange_setup.hpp"
#include "training/pending_tensors.hpp"

namespace cohort::detail {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  /// Collective. The end of the scope finishes what the scheduler has pending.
  static std::shared_ptr<Scheduler> make(const Communicator& comm,
                                         const CoordinatorOptions& options,
                                         const CallOptions& call);

  /// For `make` alone.
  Scheduler(const Communicator& comm, const CoordinatorOptions& options, const CallOptions& call);

  /// The communicator that it was made from.
  [[nodiscard]] const Communicator& parent() const { return parent_; }

  Work submit(Submission submission);
  int join(const CallOptions& options);

  /// Waits for what is pending, and ends the thread and the group. It must precede destruction.
  void close() noexcept;

 private:
  class Task;
  using Lock = std::unique_lock<std::mutex>;

  // Finishes or fails what is pending, and ends the thread. Later submissions throw.
  void finish() noexcept;
  [[noreturn]] void raise_failure() const;

  // These need the lock, though some release it for a while.
  template <class Done>
  void drive_until(Lock& lock, const Done& done, Deadline deadline = Deadline::max());
  void await_change(Lock& lock, Deadline deadline);
  void drive(Lock& lock);
  void run_round(Lock& lock);
  void schedule(Deadline due);
  [[nodiscard]] std::string name_pending() const;

  // The parts of a round, which run without the lock.
  void check_stalls(const PendingTensors::Round& round) const;
  void run(const std::vector<std::uint32_t>& slots, const CallOptions& options);

  void work_in_background();

  // For the watchdog: see `Recorder::PendingNames`.
  [[nodiscard]] std::optional<std::vector<std::uint64_t>> hash_pending();

  Communicator parent_;
  Group& parent_group_;  // These four live as long as `parent_`.
  Job& job_;
  Activity& activity_;
  Funnel* funnel_;  // Null unless the backend needs the application's threads.
  TrainingSettings settings_;
  AverageOver average_over_;
  // Points to this object in a forked child, where its destructor would join a missing thread.
  std::shared_ptr<Scheduler> leaked_in_child_;
  std::optional<Communicator> group_;
  Group* group_state_ = nullptr;  // Behind `group_`. It can be reached after the scope has ended.

  std::mutex mutex_;
  std::condition_variable changed_;  // For waiting threads: an operation or a round has ended.
  std::condition_variable work_;     // For the background thread.
  std::unordered_map<std::string_view, Task*> pending_;
  std::vector<Task*> submitted_;  // The pending tasks that no round has seen yet.
  std::exception_ptr failure_;
  bool has_changed_ = false;  // This rank has submitted or joined since the last round.
  bool driving_ = false;      // Some thread is running a round.
  bool leaving_ = false;      // Nothing more may be submitted.
  int waiters_ = 0;
  Deadline due_ = Deadline::max();  // When the background thread starts a round.
  Deadline backoff_end_;  // Waiting threads start no round before this, unless `has_changed_`.
  Clock::duration backoff_{};

  struct Join {
    CallOptions options;
    std::optional<int> last{};
  };
  bool joining_ = false;      // A thread is in `join`, which first finishes what is pending.
  std::optional<Join> join_;  // Follows that. It is set and cleared only between rounds.

  // Only the driving thread touches these.
  PendingTensors tensors_;
  BatchRunner runner_;
  std::vector<Task*> arrived_;
  Clock::time_point batch_start_;  // For the trace.

  std::thread thread_;
};

}  // namespace cohort::detail
