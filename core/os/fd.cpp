#include "os/fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>

namespace cohort::detail {
namespace {

// Whether no descriptor from `first` up to `end` is open. One call to poll checks many.
bool are_all_free(rlim_t first, rlim_t end) {
  std::array<pollfd, 512> entries;
  while (first < end) {
    const auto count = static_cast<int>(std::min<rlim_t>(entries.size(), end - first));
    for (int i = 0; i < count; ++i) entries[i] = {static_cast<int>(first++), 0, 0};
    ::poll(entries.data(), count, 0);
    const auto is_free = [](const pollfd& entry) { return entry.revents == POLLNVAL; };
    if (!std::all_of(entries.begin(), entries.begin() + count, is_free)) return false;
  }
  return true;
}

}  // namespace

void Fd::reset(int fd) noexcept {
  if (fd_ >= 0) ::close(fd_);
  fd_ = fd;
}

void open_standard_descriptors() noexcept {
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(standard, F_GETFD) >= 0) continue;
    // This takes the lowest free number, unless another thread has just taken that.
    const int fd = ::open("/dev/null", O_RDWR);
    if (fd > STDERR_FILENO) ::close(fd);
  }
}

// The limit is raised only when it is near, because a program that uses select relies on it.
void reserve_descriptors(int count) noexcept {
  open_standard_descriptors();
  constexpr rlim_t for_the_application = 512;
  const rlim_t room = for_the_application + static_cast<rlim_t>(count);
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= limit.rlim_max) return;
  if (limit.rlim_cur > room && are_all_free(limit.rlim_cur - room, limit.rlim_cur)) return;
  limit.rlim_cur = std::min(limit.rlim_cur + room, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace cohort::detail
