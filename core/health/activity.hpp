// What the flight recorders do not show of whether a rank is blocked.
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
      // A thread that finds no free place counts as not blocked, which can end no job.
      for (std::atomic<pid_t>& place : activity.waiting_) {
        if (pid_t empty = 0; place.compare_exchange_strong(empty, id)) {
          place_ = &place;
          return;
        }
      }
    }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() {
      if (place_ != nullptr) place_->store(0, std::memory_order_release);
    }

   private:
    std::atomic<pid_t>* place_ = nullptr;
  };

  /// While it lives, a coordinator is getting somewhere, so the rank is not blocked.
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

  /// For the deadlines that the watchdog does not enforce. The watchdog keeps it going.
  RunningClock clock;

  [[nodiscard]] std::set<pid_t> waiting_threads() const {
    std::set<pid_t> ids;
    for (const std::atomic<pid_t>& place : waiting_) {
      if (const pid_t id = place; id != 0) ids.insert(id);
    }
    return ids;
  }

  [[nodiscard]] bool is_working() const noexcept { return working_ != 0; }
  /// How many `Working` have ended.
  [[nodiscard]] std::uint64_t work_done() const noexcept { return work_done_; }

  /// How many of the waiting threads are in a destructor that an exception runs.
  std::atomic<int> unwinding = 0;

 private:
  std::array<std::atomic<pid_t>, 128> waiting_{};
  std::atomic<int> working_ = 0;
  std::atomic<std::uint64_t> work_done_ = 0;
};

}  // namespace cohort::detail
