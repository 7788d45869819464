#include "os/threads.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <system_error>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "os/signals.hpp"

namespace cohort::detail {
namespace {

thread_local pid_t cached_thread_id = 0;
thread_local bool started_by_cohort = false;

// The threads of this process that are not the application's.
struct KnownThreads {
  std::mutex mutex;
  std::set<pid_t> of_cohort;
  std::set<pid_t> of_backends;
};

// Never destroyed, since scopes may end while the process exits. A forked child has none of these
// threads, and may have inherited the mutex locked, so it gets a new list.
KnownThreads& known_threads() {
  static KnownThreads* instance = [] {
    ::pthread_atfork(nullptr, nullptr, [] {
      new (&known_threads()) KnownThreads;
      cached_thread_id = 0;
    });
    return new KnownThreads;
  }();
  return *instance;
}

std::set<pid_t> all_threads() {
  std::set<pid_t> ids;
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    ids.insert(std::stoi(task->path().filename()));
  }
  return ids;
}

void run_as_cohort_thread(const char* name, const std::function<void()>& body) {
  ::pthread_setname_np(::pthread_self(), name);
  started_by_cohort = true;
  const pid_t id = this_thread_id();
  KnownThreads& known = known_threads();
  std::unique_lock lock(known.mutex);
  known.of_cohort.insert(id);
  lock.unlock();
  body();
  lock.lock();
  known.of_cohort.erase(id);
}

}  // namespace

pid_t this_thread_id() noexcept {
  if (const pid_t id = cached_thread_id; id != 0) [[likely]] {
    return id;
  }
  known_threads();  // It installs the handler that clears the cache after a fork.
  return cached_thread_id = static_cast<pid_t>(::syscall(SYS_gettid));
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct BlockedSignals {
    sigset_t previous{};
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      // A fault must still reach the handler of a sanitizer or crash reporter.
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      ::pthread_sigmask(SIG_SETMASK, &all, &previous);
    }
    ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
  } const blocked;
  known_threads();
  try {
    if (!leaves_address_space(default_stack_size()))
      throw std::system_error(EAGAIN, std::generic_category());
    return std::thread(run_as_cohort_thread, name, std::move(body));
  } catch (const std::system_error& error) {
    throw Error(
        fmt::format("cannot start the thread {}: {}", name, describe_errno(error.code().value())));
  }
}

int thread_count() { return static_cast<int>(all_threads().size()); }

bool is_cohort_thread() noexcept { return started_by_cohort; }

BackendThreads::BackendThreads()
    : earlier_(all_threads()), was_marked_(set_signal_blocked(mark(), true)) {}

BackendThreads::~BackendThreads() {
  if (!was_marked_) set_signal_blocked(mark(), false);
  const std::set<pid_t> now = all_threads();
  KnownThreads& known = known_threads();
  const std::lock_guard lock(known.mutex);
  std::erase_if(known.of_backends, [&](pid_t id) { return !now.contains(id); });
  for (const pid_t id : now) {
    if (!earlier_.contains(id)) known.of_backends.insert(id);
  }
}

ThreadList list_threads() {
  std::set<pid_t> all = all_threads();
  KnownThreads& known = known_threads();
  const std::lock_guard lock(known.mutex);
  return {std::move(all), known.of_cohort, known.of_backends};
}

}  // namespace cohort::detail
