// Starts cohort's threads, and keeps track of which threads are cohort's, a backend's or the
// application's.
#pragma once

#include <sys/types.h>

#include <csignal>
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

  /// The signal that is blocked meanwhile. A thread inherits the signal mask of the one that starts
  /// it, so this marks the backend's threads and none that another thread starts at the same time.
  static int mark() { return SIGRTMAX - 5; }

 private:
  std::set<pid_t> earlier_;
  bool was_marked_ = false;
};

struct ThreadList {
  std::set<pid_t> all;  ///< Empty without /proc.
  std::set<pid_t> of_cohort;
  /// Those that appeared while a backend started. Only the ones that block the mark are its own.
  std::set<pid_t> of_backends;
};

ThreadList list_threads();

}  // namespace cohort::detail
