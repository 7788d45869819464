#include "group/standby.hpp"

#include <algorithm>
#include <utility>

namespace cohort::detail {
namespace {

// A wait within this time counts as following at once. A woken thread would hardly have begun.
constexpr std::chrono::microseconds at_once(10);

// From this streak on, the thread is left asleep.
constexpr int trusted_streak = 2;

// Reading the clock twice takes a tenth of a small call, so a trusted site is timed only so often.
constexpr unsigned calls_between_timings = 8;

constexpr std::chrono::milliseconds look_period(1);
constexpr int looks_after_last_offer = 4;

}  // namespace

bool Standby::offer(Lock& lock, std::size_t site) noexcept {
  const auto now = [] { return Clock::now().time_since_epoch().count(); };
  if (streak_ == nullptr) {
    streak_ = &streaks_[site % streaks_.size()];
    waits_before_ = activity_.waits();
    is_timed_ = *streak_ < trusted_streak || claims_ % calls_between_timings == 0;
    if (is_timed_) offered_at_.store(now(), std::memory_order_relaxed);
  }
  const bool is_quiet = *streak_ >= trusted_streak;
  if (is_quiet) ++quiet_offers_;
  const bool notifies =
      is_quiet ? !std::exchange(is_looking_, true) : !std::exchange(is_wanted_, true);
  lock.unlock();
  if (!notifies) return is_quiet;
  // The thread may take this core, and run the whole call before the notification returns.
  const Clock::rep before = now();
  woken_.notify_one();
  offered_at_.fetch_add(now() - before, std::memory_order_relaxed);
  return is_quiet;
}

void Standby::learn() noexcept {
  int& streak = *std::exchange(streak_, nullptr);
  ++claims_;
  // Another wait may depend on this work, however quickly it has ended.
  const bool is_first_wait = activity_.waits() == waits_before_;
  if (is_first_wait && !is_timed_) return;
  const Clock::time_point offered(Clock::duration(offered_at_.load(std::memory_order_relaxed)));
  const bool is_at_once = is_first_wait && Clock::now() - offered < at_once;
  streak = is_at_once ? std::min(streak + 1, trusted_streak) : std::min(streak, 0);
}

// The delay may have stalled other ranks, so a site that misleads again and again is hardly
// trusted.
void Standby::distrust() noexcept {
  constexpr int longest_setback = 4096;
  if (streak_ == nullptr || *streak_ < trusted_streak) return;
  setback_ = std::min(2 * setback_, longest_setback);
  *streak_ = -setback_;
}

void Standby::wake() noexcept {
  if (!std::exchange(is_wanted_, true)) woken_.notify_one();
}

void Standby::sleep(Lock& lock, const std::function<bool()>& has_work) {
  const auto is_wanted = [this] { return is_wanted_; };
  for (int idle_looks = 0; !is_wanted_;) {
    if (!is_looking_) {
      woken_.wait(lock, [this] { return is_wanted_ || is_looking_; });
      idle_looks = 0;
      continue;
    }
    const unsigned offers_before = quiet_offers_;
    if (woken_.wait_for(lock, look_period, is_wanted) || is_left_alone(lock, has_work)) break;
    idle_looks = quiet_offers_ == offers_before ? idle_looks + 1 : 0;
    is_looking_ = idle_looks < looks_after_last_offer;
  }
  is_wanted_ = false;
}

// This thread may have interrupted a caller that was about to wait, so it looks twice.
bool Standby::is_left_alone(Lock& lock, const std::function<bool()>& has_work) {
  if (!has_work()) return false;
  const unsigned claims_before = claims_;
  if (woken_.wait_for(lock, 5 * at_once, [this] { return is_wanted_; })) return true;
  if (claims_ != claims_before || !has_work()) return false;
  distrust();
  return true;
}

}  // namespace cohort::detail
