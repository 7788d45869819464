// Builds the part of an error message that names the resource limit behind a failed system call,
// its value, and the remedy. It is header-only, so that the plugins can use it without linking
// libcohort.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>
#include <string>
#include <system_error>

namespace cohort::detail {

/// Returns "the limit on <what> is <value> (ulimit -<flag>)", in the shell's unit, or "" if the
/// resource is unlimited.
template <class Resource>
std::string name_ulimit(Resource resource, const char* what, char flag, bool in_kib) {
  rlimit limit{};
  if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return "";
  const std::string value =
      in_kib ? std::to_string(limit.rlim_cur / 1024) + " KiB" : std::to_string(limit.rlim_cur);
  return std::string("the limit on ") + what + " is " + value + " (ulimit -" + flag + ")";
}

/// Whether this process has about as many memory mappings as the kernel allows.
inline bool is_out_of_mappings() {
  long most = 0;
  std::ifstream("/proc/sys/vm/max_map_count") >> most;
  const int maps = ::open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (maps < 0) return false;
  long lines = 0;
  std::array<char, 4096> chunk;
  for (ssize_t got = 0; (got = ::read(maps, chunk.data(), chunk.size())) > 0;) {
    lines += std::count(chunk.begin(), chunk.begin() + got, '\n');
  }
  ::close(maps);
  return most != 0 && lines + 16 >= most;
}

/// Names the limit behind a failed mapping or allocation, and its remedy. Returns "" if none is
/// set.
inline std::string name_memory_limit() {
  if (is_out_of_mappings()) {
    return "the limit on memory mappings is reached; raise it with sysctl vm.max_map_count, or "
           "make fewer allocations and groups";
  }
  std::string limit = name_ulimit(RLIMIT_AS, "address space", 'v', true);
  if (limit.empty()) limit = name_ulimit(RLIMIT_DATA, "data memory", 'd', true);
  return limit.empty() ? "" : limit + "; raise it";
}

/// The bytes of address space that a large mapping must leave free for small allocations.
inline constexpr std::size_t spare_address_space = 1 << 20;

/// Whether a mapping of `bytes` would leave `spare_address_space` free under `ulimit -v`. Otherwise
/// the next small allocation might fail, perhaps on a thread that cannot report it. If it returns
/// false, errno is ENOMEM.
inline bool leaves_address_space(std::size_t bytes) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return true;
  // A trial mapping could make another thread's allocation fail, so this reads the size in use.
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  errno = ENOMEM;
  return (pages * ::getpagesize()) + bytes + spare_address_space <= limit.rlim_cur;
}

/// The size of a new thread's stack, in bytes.
inline std::size_t default_stack_size() {
  pthread_attr_t defaults;
  std::size_t stack = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &stack);
  ::pthread_attr_destroy(&defaults);
  return stack;
}

/// Names the limit that kept a thread or process from starting, and its remedy.
inline std::string name_task_limit() {
  // A thread whose stack cannot be mapped fails with the same code as one thread too many.
  const std::size_t stack = default_stack_size();
  void* trial = ::mmap(nullptr, stack + spare_address_space, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (trial == MAP_FAILED) {
    const std::string limit = name_memory_limit();
    return (limit.empty() ? "free some memory" : limit) + ", or lower a thread's stack of " +
           std::to_string(stack / 1024) + " KiB (ulimit -s)";
  }
  ::munmap(trial, stack + spare_address_space);
  const std::string limit = name_ulimit(RLIMIT_NPROC, "processes and threads", 'u', false);
  const std::string tasks =
      limit.empty() ? "the limit on processes and threads is reached; raise the cgroup's "
                      "pids.max or sysctl kernel.threads-max, or start fewer ranks"
                    : limit + "; raise it or the cgroup's pids.max, or start fewer ranks";
  // Another thread may have given memory back between the failure and the trial.
  const std::string memory = name_memory_limit();
  return memory.empty() ? tasks : tasks + ". Or else " + memory;
}

/// Names the limit that causes an `errno` value, and its remedy. Returns "" if no limit does.
/// `EAGAIN` is taken to come from starting a thread or a process.
inline std::string name_limit(int code) {
  switch (code) {
    case EMFILE:
      return name_ulimit(RLIMIT_NOFILE, "open files", 'n', false) +
             "; raise it, or use fewer ranks or groups";
    case ENFILE:
      return "the system's limit on open files is reached; raise it with sysctl fs.file-max";
    case EFBIG: {
      const std::string limit = name_ulimit(RLIMIT_FSIZE, "the size of a file", 'f', true);
      return limit.empty() ? "" : limit + "; raise it";
    }
    case ENOMEM:
      return name_memory_limit();
    case EAGAIN:
      return name_task_limit();
    default:
      return "";
  }
}

/// Names the limits that are too low, or nearly so, for a typical MPI to start so many ranks.
/// Returns "" if there are none. An MPI that hits one aborts or hangs without naming it.
inline std::string name_limits_near_mpi(int ranks) {
  std::string found;
  const auto below = [&](auto resource, rlim_t enough, const char* what, char flag, bool in_kib) {
    rlimit limit{};
    if (::getrlimit(resource, &limit) != 0 || limit.rlim_cur >= enough) return;
    found += name_ulimit(resource, what, flag, in_kib) + "; ";
  };
  const auto count = static_cast<rlim_t>(ranks);
  below(RLIMIT_FSIZE, rlim_t{16} << 20, "the size of a file", 'f', true);
  below(RLIMIT_AS, rlim_t{512} << 20, "address space", 'v', true);
  below(RLIMIT_DATA, rlim_t{128} << 20, "data memory", 'd', true);
  below(RLIMIT_NOFILE, 64 + (8 * count), "open files", 'n', false);
  below(RLIMIT_NPROC, 16 + (8 * count), "processes and threads", 'u', false);
  return found.empty() ? "" : "MPI may be unable to start: " + found + "raise it";
}

/// The system's message for an `errno` value, followed by `name_limit`.
inline std::string describe_errno(int code) {
  const std::string limit = name_limit(code);
  return std::generic_category().message(code) + (limit.empty() ? "" : "; " + limit);
}

}  // namespace cohort::detail
