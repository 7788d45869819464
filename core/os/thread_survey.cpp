#include "os/thread_survey.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "os/signals.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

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
    return blocks(BackendThreads::mark()) && !name.starts_with("cuda");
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

ThreadSurvey survey_threads(const std::set<pid_t>& blocked) {
  const auto [all, of_cohort, of_backends] = list_threads();

  // Without /proc nothing is known, so any thread may be there.
  ThreadSurvey survey{.free = all.empty() ? 1 : 0};
  std::string sleepers;
  int sanitizers_left = sanitizer_threads;
  const bool signals_may_wake = handles_signals();
  for (const pid_t id : all) {
    if (of_cohort.contains(id)) continue;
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
