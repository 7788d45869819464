// Starts cohort's threads, tells them from a backend's and the application's, and finds out whether
// any of the application's could still make a call.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <set>
#include <thread>

namespace cohort::detail {

/// The kernel's id of the calling thread, without a system call.
pid_t this_thread_id() noexcept;

/// Starts a thread that blocks all signals, so that the application's threads keep getting them.
/// Throws an `Error` that names the limit if there can be no more threads.
std::thread start_thread(const char* name, std::function<void()> body);

/// How many threads this process has, or 0 without /proc.
int thread_count();

/// Whether the calling thread came from `start_thread`.
bool is_cohort_thread() noexcept;

/// The threads that the calling thread starts while this lives are a backend's.
class BackendThreads {
 public:
  BackendThreads();
  BackendThreads(const BackendThreads&) = delete;
  BackendThreads& operator=(const BackendThreads&) = delete;
  ~BackendThreads();

 private:
  std::set<pid_t> earlier_;
  bool was_marked_ = false;
};

struct ThreadSurvey {
  /// How many of the application's threads run, or can be woken by a timer, a signal, a file or
  /// another process.
  int free = 0;
  /// The same in two surveys only if none of the application's sleeping threads ran in between.
  std::uint64_t stamp = 0;
};

/// Has later surveys pass over these threads in place of the earlier list, and over signal
/// handlers.
void exempt_from_survey(std::set<pid_t> ids);

/// Looks in /proc at the application's threads, of which those in `blocked` are known to wait in
/// cohort. A rank in which none is free is unable to end a deadlock.
ThreadSurvey survey_threads(const std::set<pid_t>& blocked);

}  // namespace cohort::detail
