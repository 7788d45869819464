// Points in time at which a wait ends, on the monotonic clock.
#pragma once

#include <algorithm>
#include <chrono>

#include "cohort/types.hpp"

namespace cohort::detail {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

/// Ten years: longer than any job, and far from overflowing a clock.
inline constexpr Seconds forever{315'360'000};

inline std::chrono::nanoseconds to_nanoseconds(Seconds length) {
  return std::chrono::duration_cast<std::chrono::nanoseconds>(std::min(length, forever));
}

inline Deadline deadline_in(Seconds length) { return Clock::now() + to_nanoseconds(length); }

/// The time left, as `poll` takes it.
inline int milliseconds_until(Deadline deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  return static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 1'000'000'000));
}

}  // namespace cohort::detail
