// The Coordinator's threads and clocks, around the Negotiator.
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

#include "training/batch.hpp"
#include "training/job.hpp"
#include "util/deadline.hpp"

namespace cohort::detail {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  /// Collective.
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

  // These need the lock, though some release it for a while.
  template <class Done>
  void drive_until(Lock& lock, const Done& done, Deadline deadline = Deadline::max());
  void drive(Lock& lock);
  void run_round(Lock& lock);
  void fail_pending(const std::exception_ptr& error);
  void schedule(Deadline due);
  [[nodiscard]] std::string name_pending() const;

  // The parts of a round, which run without it.
  Batches exchange_reports(const CallOptions& options);
  void check_stalls(const Resolution& resolution);
  void run(const std::vector<std::uint32_t>& slots, const CallOptions& options);

  void work_in_background();

  // For the watchdog: see `Recorder::PendingNames`.
  [[nodiscard]] std::optional<std::vector<std::uint64_t>> hash_pending();

  Communicator parent_;
  Job& job_;  // It lives as long as `parent_`.
  TrainingSettings settings_;
  AverageOver average_over_;
  std::optional<Communicator> group_;
  Group* inner_ = nullptr;  // What is behind `group_`, even once the scope has ended.

  std::mutex mutex_;
  std::condition_variable changed_;  // For waiting threads: the driver has finished something.
  std::condition_variable work_;     // For the background thread.
  std::unordered_map<std::string_view, Task*> pending_;
  std::exception_ptr failure_;
  bool has_news_ = false;  // Something was submitted, or this rank joined, since the last round.
  bool driving_ = false;
  bool closed_ = false;
  int waiters_ = 0;
  Deadline due_ = Deadline::max();  // When the background thread starts a round.
  Deadline resting_until_;          // Waiting threads start none before this, short of news.
  Clock::duration rest_{};

  struct Join {
    CallOptions options;
    Clock::time_point since;
    bool announced = false;
    std::optional<int> last{};
  };
  bool joining_ = false;
  std::optional<Join> join_;  // It comes and goes only between rounds.

  // Only the driving thread touches these.
  Negotiator negotiator_;
  std::vector<Task*> announced_;  // The tasks of the current round.
  std::vector<Task*> by_slot_;
  std::vector<std::uint64_t> words_;

  std::thread thread_;
};

}  // namespace cohort::detail
