// Finds out from /proc whether any of the application's threads could still make a call. A rank in
// which none can is unable to end a deadlock.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <set>

namespace cohort::detail {

struct ThreadSurvey {
  /// How many of the application's threads run, or can be woken by a timer, a signal, a file or
  /// another process.
  int free = 0;
  /// The same in two surveys only if none of the application's sleeping threads ran in between.
  std::uint64_t stamp = 0;
};

/// Looks at the application's threads, of which those in `blocked` are known to wait in cohort.
ThreadSurvey survey_threads(const std::set<pid_t>& blocked);

}  // namespace cohort::detail
