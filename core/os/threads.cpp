#include "os/threads.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <optional>
#include <sstream>
#include <system_error>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "os/signals.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

thread_local pid_t cached_thread_id = 0;
thread_local bool started_by_cohort = false;

// This signal is blocked while a backend starts. A thread inherits the signal mask of the one that
// starts it, so it marks the backend's threads and none that another thread starts meanwhile.
int backend_mark() { return SIGRTMAX - 5; }

// The threads of this process that are not the application's.
struct KnownThreads {
  std::mutex mutex;
  std::set<pid_t> of_cohort;
  // Those that appeared while a backend started. Only the ones that block the mark are its own.
  std::set<pid_t> of_backends;
  std::optional<std::set<pid_t>> exempt;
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

// Empty without /proc.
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

// ThreadSanitizer keeps a thread of its own, and a second after a fork. They block all signals.
#ifdef __SANITIZE_THREAD__
constexpr int sanitizer_threads = 2;
#else
constexpr int sanitizer_threads = 0;
#endif

struct ThreadStatus {
  explicit ThreadStatus(pid_t id) {
    std::ifstream status(fmt::format("/proc/self/task/{}/status", id));
    for (std::string line, key; std::getline(status, line);) {
      std::istringstream fields(line);
      fields >> key;
      if (key == "Name:") fields >> name;
      if (key == "State:") fields >> state;
      if (key == "SigBlk:") fields >> std::hex >> blocked_signals;
      if (key == "voluntary_ctxt_switches:") fields >> sleeps;
    }
  }

  [[nodiscard]] bool blocks(int signal) const {
    return (blocked_signals >> (signal - 1) & 1U) != 0;
  }

  // The CUDA driver may start inside a backend, but its threads run the application's callbacks
  // and wake threads that wait for a GPU.
  [[nodiscard]] bool may_belong_to_backend() const {
    return blocks(backend_mark()) && !name.starts_with("cuda");
  }

  std::string name;
  char state = '?';
  std::uint64_t blocked_signals = 0;
  std::uint64_t sleeps = 0;
};

bool is_in_private_memory(std::uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t first = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string rights;
    std::istringstream(line) >> std::hex >> first >> dash >> end >> rights;
    if (first <= address && address < end) return rights.ends_with('p');
  }
  return false;
}

// Whether only another thread of this process can wake it: it waits on a futex in private memory
// with no timeout, as in a mutex, a condition variable, a join or an idle thread pool.
bool waits_for_another_thread(pid_t id) {
  long number = -1;
  std::uintptr_t address = 0;
  std::uint64_t operation = 0;
  std::uint64_t value = 0;
  std::uintptr_t timeout = 0;
  std::ifstream call(fmt::format("/proc/self/task/{}/syscall", id));
  if (!(call >> number >> std::hex >> address >> operation >> value >> timeout)) return false;
  const int command = static_cast<int>(operation) & FUTEX_CMD_MASK;
  return number == SYS_futex && (command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET) &&
         timeout == 0 && ((operation & FUTEX_PRIVATE_FLAG) != 0 || is_in_private_memory(address));
}

// Whether the application handles a signal that can come while all of its threads wait. Such a
// handler may wake one of them. cohort's own handlers only set a flag.
bool handles_signals() {
  constexpr std::array caused_by_a_thread{SIGSEGV, SIGBUS, SIGFPE,  SIGILL,
                                          SIGABRT, SIGSYS, SIGTRAP, SIGPIPE};
  Dl_info cohort{};
  ::dladdr(reinterpret_cast<void*>(&handles_signals), &cohort);
  for (int signal = 1; signal < NSIG; ++signal) {
    const sighandler_t handler = handler_of(signal);
    if (handler == SIG_DFL || handler == SIG_IGN) continue;
    if (std::ranges::count(caused_by_a_thread, signal) != 0) continue;
    Dl_info owner{};
    ::dladdr(reinterpret_cast<void*>(handler), &owner);
    if (owner.dli_fbase != cohort.dli_fbase) return true;
  }
  return false;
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
    : earlier_(all_threads()), was_marked_(set_signal_blocked(backend_mark(), true)) {}

BackendThreads::~BackendThreads() {
  if (!was_marked_) set_signal_blocked(backend_mark(), false);
  const std::set<pid_t> now = all_threads();
  KnownThreads& known = known_threads();
  const std::lock_guard lock(known.mutex);
  std::erase_if(known.of_backends, [&](pid_t id) { return !now.contains(id); });
  for (const pid_t id : now) {
    if (!earlier_.contains(id)) known.of_backends.insert(id);
  }
}

void exempt_from_survey(std::set<pid_t> ids) {
  KnownThreads& known = known_threads();
  const std::lock_guard lock(known.mutex);
  known.exempt = std::move(ids);
}

ThreadSurvey survey_threads(const std::set<pid_t>& blocked) {
  const std::set<pid_t> all = all_threads();
  KnownThreads& known = known_threads();
  std::unique_lock lock(known.mutex);
  const auto [of_cohort, of_backends, exempt] =
      std::tuple(known.of_cohort, known.of_backends, known.exempt);
  lock.unlock();

  // Without /proc nothing is known, so any thread may be there.
  ThreadSurvey survey{.free = all.empty() ? 1 : 0};
  std::string sleepers;
  int sanitizers_left = sanitizer_threads;
  const bool signals_may_wake = !exempt && handles_signals();
  for (const pid_t id : all) {
    if (of_cohort.contains(id) || (exempt && exempt->contains(id))) continue;
    const ThreadStatus status(id);
    const bool has_exited = status.state == 'Z';
    // One that is swapping, or held by a debugger, may have its result already.
    const bool is_waiting = blocked.contains(id) && (status.state == 'R' || status.state == 'S');
    if (has_exited || is_waiting || (of_backends.contains(id) && status.may_belong_to_backend())) {
      continue;
    }
    if (status.blocks(SIGTERM) && sanitizers_left-- > 0) continue;
    if (status.state == 'S' && waits_for_another_thread(id) && !signals_may_wake) {
      sleepers += fmt::format("{}:{} ", id, status.sleeps);
    } else {
      ++survey.free;
    }
  }
  survey.stamp = stable_hash(sleepers);
  return survey;
}

}  // namespace cohort::detail
