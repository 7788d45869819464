#include "util/fd.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>

namespace cohort::detail {

void Fd::reset(int fd) noexcept {
  if (fd_ >= 0) ::close(fd_);
  fd_ = fd;
}

void reserve_descriptors(int count) noexcept {
  constexpr rlim_t for_the_application = 768;
  const rlim_t wanted = for_the_application + static_cast<rlim_t>(count);
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace cohort::detail
