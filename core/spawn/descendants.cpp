#include "spawn/descendants.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <set>
#include <thread>
#include <tuple>

#include "os/fd.hpp"
#include "os/process.hpp"
#include "os/system.hpp"

namespace cohort::detail {
namespace {

// A process that is stuck in a driver may not end for a long time after SIGKILL.
constexpr std::chrono::seconds longest_wait_for_the_killed{5};

// No machine starts enough processes in this time to use all ids once.
constexpr std::chrono::milliseconds short_job{50};

// In hexadecimal, a mark is a 1 followed by this many random digits.
constexpr int mark_digits = 15;

bool is_mark(rlim_t limit) { return limit >> (4 * mark_digits) == 1; }

// The id that the kernel gave out last, or 0 if it does not tell.
pid_t newest_pid() {
  const Fd file(::open("/proc/sys/kernel/ns_last_pid", O_RDONLY | O_CLOEXEC));
  std::array<char, 16> text{};
  if (::read(file.get(), text.data(), text.size() - 1) <= 0) return 0;
  return static_cast<pid_t>(std::strtol(text.data(), nullptr, 10));
}

// Visits at least the processes whose id is `lowest` or more. It allocates nothing, because the
// guard may be the fork of a process with threads.
template <class Visit>
void for_each_process(const Visit& visit, pid_t lowest = 0) {
  const Fd folder(::open("/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // In /proc, the offset of a process's entry is a little more than its id.
  ::lseek(folder.get(), lowest, SEEK_SET);
  alignas(dirent64) std::array<char, 8192> entries;
  for (ssize_t size = 0; (size = ::getdents64(folder.get(), entries.data(), entries.size())) > 0;) {
    for (ssize_t offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + offset);
      offset += entry->d_reclen;
      const auto pid = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
      if (pid > 0) visit(pid);
    }
  }
}

// The guard runs none of the application's code, so the application's fork handlers need not run.
pid_t fork_without_handlers() {
#if __GLIBC_PREREQ(2, 34)
  return ::_Fork();
#else
  return ::fork();
#endif
}

void close_all_descriptors() {
#ifdef SYS_close_range
  if (::syscall(SYS_close_range, 0, ~0U, 0) == 0) return;
#endif
  const long limit = std::min(::sysconf(_SC_OPEN_MAX), 1L << 16);
  for (int fd = 0; fd < limit; ++fd) ::close(fd);
}

}  // namespace

Descendants::Descendants()
    : mark_(std::stoull('1' + random_token().substr(0, mark_digits), nullptr, 16)) {
  for (const auto resource : {RLIMIT_LOCKS, RLIMIT_RTTIME}) {
    rlimit limit{};
    if (!resource_ && ::getrlimit(resource, &limit) == 0 && limit.rlim_max == RLIM_INFINITY)
      resource_ = resource;
  }
  const pid_t parent = ::getpid();
  sigset_t mask;
  guard_ = fork_with_signals_blocked(mask, fork_without_handlers);
  if (guard_ == 0) guard(parent);
  if (guard_ < 0) throw_errno("cannot start the process that guards the workers");
}

Descendants::~Descendants() {
  // The first process of a container has orphans to reap even if all have ended.
  if ((!have_ended_ || ::getpid() == 1) && may_exist()) kill_all();
  ::kill(guard_, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(guard_, nullptr, 0));
}

// The workers of a nested job carry that job's mark instead of ours, so they are found through
// their parent, which has ours.
void Descendants::signal_with_nested_jobs(int signal, pid_t spared) const {
  std::set<rlim_t> marks{mark_};
  for (std::size_t known = 0; known != marks.size();) {
    known = marks.size();
    for_each_process([&](pid_t pid) {
      const rlim_t mark = mark_of(pid);
      if (is_mark(mark) && !marks.contains(mark) && marks.contains(mark_of(parent_of(pid)))) {
        marks.insert(mark);
      }
    });
  }
  for_each_process([&](pid_t pid) {
    if (marks.contains(mark_of(pid)) && ::getpgid(pid) != spared) ::kill(pid, signal);
  });
}

int Descendants::await_end(Seconds timeout) {
  const int alive = may_exist() ? repeat_signal(0, timeout) : 0;
  have_ended_ = alive == 0;
  return alive;
}

void Descendants::set_mark(rlim_t mark) const noexcept {
  const rlimit limit{mark, RLIM_INFINITY};
  if (resource_) ::setrlimit(*resource_, &limit);
}

rlim_t Descendants::mark_of(pid_t pid) const noexcept {
  rlimit limit{};
  const bool is_read = resource_ && pid > 0 && ::prlimit(pid, *resource_, nullptr, &limit) == 0;
  return is_read ? limit.rlim_cur : RLIM_INFINITY;
}

// Signals the marked processes until none is left or `timeout` is over. Returns how many are left.
int Descendants::repeat_signal(int signal, Seconds timeout) const noexcept {
  const Deadline give_up = deadline_in(timeout);
  while (true) {
    int alive = 0;
    for_each_process([&](pid_t pid) {
      if (includes(pid) && ::kill(pid, signal) == 0 && state_of(pid) != ProcessState::ended) {
        ++alive;
      }
    });
    if (alive == 0 || Clock::now() >= give_up) return alive;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

// Looking at every process of a large machine would take longer than a short job itself. But ids
// rise until they wrap around, so the processes of such a job all come after the guard.
bool Descendants::may_exist() const noexcept {
  if (Clock::now() - started_ > short_job) return true;
  bool found = false;
  for_each_process([&](pid_t pid) { found = found || includes(pid); }, guard_);
  return found || newest_pid() < guard_;
}

void Descendants::kill_all() const noexcept {
  std::ignore = repeat_signal(SIGKILL, longest_wait_for_the_killed);
  // The first process of a container inherits the orphans, and nobody else can reap them.
  if (::getpid() != 1) return;
  for_each_process([&](pid_t pid) {
    if (includes(pid)) ::waitpid(pid, nullptr, WNOHANG);
  });
}

// All signals stay blocked. The guard leaves the parent's group, name and mark, so that whatever
// kills the parent by one of those, such as the supervisor of an outer job, misses the guard.
void Descendants::guard(pid_t parent) const noexcept {
  ::setpgid(0, 0);
  ::prctl(PR_SET_NAME, "cohort-guard");
  set_mark(RLIM_INFINITY);
  close_all_descriptors();
  ::prctl(PR_SET_PDEATHSIG, SIGHUP);
  sigset_t hangup;
  sigemptyset(&hangup);
  sigaddset(&hangup, SIGHUP);
  while (::getppid() == parent) ::sigwaitinfo(&hangup, nullptr);
  kill_all();
  ::_exit(0);
}

}  // namespace cohort::detail
