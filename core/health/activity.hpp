// The part of "is this rank blocked?" that the flight recorders cannot answer: which threads wait
// for async calls, and whether a Coordinator is running operations.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <set>

#include "os/stopwatch.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

class Activity {
 public:
  /// While it lives, the calling thread is blocked until an async or named operation ends.
  class Waiting {
   public:
    explicit Waiting(Activity& activity) noexcept {
      const pid_t id = this_thread_id();
      // A thread that finds no free slot counts as not blocked, so it cannot cause a false
      // deadlock.
      for (std::atomic<pid_t>& slot : activity.waiting_) {
        if (pid_t empty = 0; slot.compare_exchange_strong(empty, id)) {
          slot_ = &slot;
          return;
        }
      }
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() {
      if (slot_ != nullptr) slot_->store(0, std::memory_order_release);
    }

   private:
    std::atomic<pid_t>* slot_ = nullptr;
  };

  /// While it lives, a Coordinator is running an operation, so the rank is not blocked.
  class Working {
   public:
    explicit Working(Activity& activity) noexcept : activity_(activity) { ++activity_.working_; }
    Working(const Working&) = delete;
    Working& operator=(const Working&) = delete;
    ~Working() {
      ++activity_.work_done_;
      --activity_.working_;
    }

   private:
    Activity& activity_;
  };

  /// Counts a blocking call or a wait of the application's. A count may be lost between threads.
  void count_wait() noexcept { waits_.store(waits() + 1, std::memory_order_relaxed); }
  [[nodiscard]] unsigned waits() const noexcept { return waits_.load(std::memory_order_relaxed); }

  /// Stands still while the process is stopped. The watchdog reads it often enough for that.
  RunningClock clock;

  [[nodiscard]] std::set<pid_t> waiting_threads() const {
    std::set<pid_t> ids;
    for (const std::atomic<pid_t>& slot : waiting_) {
      if (const pid_t id = slot; id != 0) ids.insert(id);
    }
    return ids;
  }

  [[nodiscard]] bool is_working() const noexcept { return working_ != 0; }
  /// How many `Working` have ended.
  [[nodiscard]] std::uint64_t work_done() const noexcept { return work_done_; }

  /// How many of the waiting threads are in a destructor during stack unwinding.
  std::atomic<int> unwinding = 0;
  /// How many of the application's callbacks are still to be called. A thread may be waiting for
  /// one outside cohort, as on a future.
  std::atomic<int> callbacks = 0;

 private:
  std::array<std::atomic<pid_t>, 128> waiting_{};
  std::atomic<unsigned> waits_ = 0;
  std::atomic<int> working_ = 0;
  std::atomic<std::uint64_t> work_done_ = 0;
};

}  // namespace cohort::detail
