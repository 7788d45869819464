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
#include <thread>

#include "spawn/process.hpp"
#include "util/deadline.hpp"
#include "util/fd.hpp"
#include "util/system.hpp"

namespace cohort::detail {
namespace {

// A process that is stuck in a driver may not end for a long time after SIGKILL.
constexpr std::chrono::seconds longest_wait_for_the_killed{5};

// No machine starts enough processes in this time to use all ids once.
constexpr std::chrono::milliseconds short_job{50};

rlim_t random_mark() {
  constexpr int digits = 15;
  return (rlim_t{1} << (4 * digits)) + std::stoull(random_token().substr(0, digits), nullptr, 16);
}

void set_mark(rlim_t mark) {
  const rlimit limit{mark, RLIM_INFINITY};
  ::setrlimit(RLIMIT_LOCKS, &limit);
}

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
  // A process's position in this folder is a little more than its id.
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

Descendants::Descendants() : mark_(random_mark()) {
  const pid_t parent = ::getpid();
  sigset_t mask;
  guard_ = fork_with_signals_blocked(mask, fork_without_handlers);
  if (guard_ == 0) guard(parent);
  if (guard_ < 0) throw_errno("cannot start the process that guards the workers");
}

Descendants::~Descendants() {
  if (may_exist()) kill_all();
  ::kill(guard_, SIGKILL);
  while (::waitpid(guard_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void Descendants::mark_this_process() const noexcept { set_mark(mark_); }

bool Descendants::includes(pid_t pid) const noexcept {
  rlimit limit{};
  return ::prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) == 0 && limit.rlim_cur == mark_;
}

int Descendants::send_signal(int signal, pid_t spared) const noexcept {
  int alive = 0;
  for_each_process([&](pid_t pid) {
    if (!includes(pid) || ::getpgid(pid) == spared || ::kill(pid, signal) != 0) return;
    if (state_of(pid) != ProcessState::ended) ++alive;
  });
  return alive;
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
  const Deadline give_up = deadline_in(longest_wait_for_the_killed);
  while (send_signal(SIGKILL) > 0 && Clock::now() < give_up) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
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
