// Times and memory of the slowest and the largest rank.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cohort/cohort.hpp>
#include <functional>
#include <vector>

namespace bench {

/// Collective. The ranks start together.
inline double seconds_of(const std::function<void()>& action) {
  cohort::barrier();
  const auto start = std::chrono::steady_clock::now();
  action();
  const cohort::Seconds took = std::chrono::steady_clock::now() - start;
  return cohort::all_reduce_value(took.count(), cohort::Op::max);
}

/// Collective. The most resident memory that any rank has had.
inline double peak_mib() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return cohort::all_reduce_value(usage.ru_maxrss / 1024.0, cohort::Op::max);
}

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace bench
