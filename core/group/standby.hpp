// Decides when to wake a background thread for async calls.
//
// A wake-up costs ten times as much as a small call, and is wasted if the caller waits for the call
// at once, since it then runs the call itself. So the standby learns, for each line of the
// application that starts calls, whether a wait follows at once, with no other between. For such a
// line it leaves the thread asleep. In case it is wrong, the thread looks for calls every
// millisecond while that goes on.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>

#include "cohort/types.hpp"
#include "health/activity.hpp"

namespace cohort::detail {

/// Every method needs one mutex of the owner's to be held.
class Standby {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit Standby(Activity& activity) : activity_(activity) {}

  /// Stands for the place that has started a call.
  static std::size_t site_of(const CallOptions& options) noexcept {
    return reinterpret_cast<std::uintptr_t>(options.file) + (2 * std::size_t(options.line));
  }
  /// Stands for the return from a wait for such a call, while other calls are left.
  static std::size_t site_after_wait(const CallOptions& options) noexcept {
    return site_of(options) + 1;
  }

  /// There is work that no thread is doing. Until the next `claim`, further offers are treated as
  /// the first. It releases the lock, and returns whether it has left the thread asleep.
  bool offer(Lock& lock, std::size_t site) noexcept;

  /// One of the application's threads has come to wait for the work, or to collect it.
  void claim() noexcept {
    if (streak_ != nullptr) learn();
    activity_.count_wait();
  }

  /// The work that was offered has turned out to need the thread.
  void distrust() noexcept;

  /// Wakes the thread, whatever has been learnt.
  void wake() noexcept;

  /// For the background thread. Returns when it should look for work, which it may not find.
  void sleep(Lock& lock, const std::function<bool()>& has_work);

 private:
  using Clock = std::chrono::steady_clock;

  void learn() noexcept;
  bool is_left_alone(Lock& lock, const std::function<bool()>& has_work);

  Activity& activity_;
  /// For each site, by its hash: how often in a row a wait has followed at once.
  std::array<int, 127> streaks_{};

  // About the first offer since the last claim.
  int* streak_ = nullptr;  ///< Its site's; null if there was no offer.
  unsigned waits_before_ = 0;
  bool is_timed_ = false;
  std::atomic<Clock::rep> offered_at_ = 0;  ///< Time spent on waking the thread is added to it.

  /// How far below 0 a streak starts again after `distrust`. It keeps doubling.
  int setback_ = 16;
  unsigned claims_ = 0;
  unsigned quiet_offers_ = 0;  ///< Those that did not wake the thread.
  bool is_wanted_ = false;
  bool is_looking_ = false;  ///< The thread wakes by itself, every millisecond.
  std::condition_variable woken_;
};

}  // namespace cohort::detail
