// Words for a system call that a resource limit has stopped: which limit, its value, and the
// remedy. It is header-only, so that core and the plugins say the same.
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

/// "the limit on <what> is <value> (ulimit -<flag>)", in the shell's unit, or nothing if the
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

/// The limit behind a failed mapping or allocation, and its remedy; nothing if none is set.
inline std::string name_memory_limit() {
  if (is_out_of_mappings()) {
    return "the limit on memory mappings is reached; raise it with sysctl vm.max_map_count, or "
           "make fewer allocations and groups";
  }
  std::string limit = name_ulimit(RLIMIT_AS, "address space", 'v', true);
  if (limit.empty()) limit = name_ulimit(RLIMIT_DATA, "data memory", 'd', true);
  return limit.empty() ? "" : limit + "; raise it";
}

inline constexpr std::size_t spare_address_space = 1 << 20;

/// Whether a mapping would leave some address space under `ulimit -v`. If it took the last, the
/// next small allocation would fail, perhaps on a thread that cannot report it. Sets errno if not.
inline bool leaves_address_space(std::size_t bytes) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return true;
  // A trial mapping could starve another thread for a moment, so count instead.
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  errno = ENOMEM;
  return (pages * ::getpagesize()) + bytes + spare_address_space <= limit.rlim_cur;
}

inline std::size_t default_stack_size() {
  pthread_attr_t defaults;
  std::size_t stack = 0;
  ::pthread_attr_init(&defaults);
  ::pthread_attr_getstacksize(&defaults, &stack);
  ::pthread_attr_destroy(&defaults);
  return stack;
}

/// The limit behind a thread or process that could not start, and its remedy.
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
  ::munmap(trial, stack + (1 << 20));
  const std::string limit = name_ulimit(RLIMIT_NPROC, "processes and threads", 'u', false);
  const std::string tasks =
      limit.empty() ? "the limit on processes and threads is reached; raise the cgroup's "
                      "pids.max or sysctl kernel.threads-max, or start fewer ranks"
                    : limit + "; raise it or the cgroup's pids.max, or start fewer ranks";
  // Another thread may have given memory back between the failure and the trial.
  const std::string memory = name_memory_limit();
  return memory.empty() ? tasks : tasks + ". Or else " + memory;
}

/// The limit that an `errno` value stands for, and its remedy; nothing if it stands for none.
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

/// The limits that are too low for a usual MPI to start so many ranks, or close to it, and the
/// remedy; nothing if there are none. An MPI that meets one aborts or hangs without naming it.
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

/// What the system says of an `errno` value, followed by `name_limit`.
inline std::string describe_errno(int code) {
  const std::string limit = name_limit(code);
  return std::generic_category().message(code) + (limit.empty() ? "" : "; " + limit);
}

}  // namespace cohort::detail
