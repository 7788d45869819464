#include "os/keepalive.hpp"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <climits>
#include <cmath>
#include <utility>

// The C library's tcp_info ends before the count of packets, and its header clashes with this one.
#include <linux/tcp.h>

namespace cohort::detail {
namespace {

// In whole seconds, as the kernel takes it.
Seconds probe_period(Seconds limit) {
  return Seconds(std::clamp(std::floor(limit.count() / 30), 1.0, 10.0));
}

bool set_tcp_option(int fd, int name, double value) {
  const int number = static_cast<int>(std::min<double>(value, INT_MAX));
  return ::setsockopt(fd, IPPROTO_TCP, name, &number, sizeof number) == 0;
}

}  // namespace

Seconds Keepalive::look_period(Seconds limit) { return probe_period(limit) / 4; }

Keepalive::Keepalive(int fd, Seconds limit)
    : fd_(fd), limit_(limit), is_tcp_(set_tcp_option(fd, TCP_USER_TIMEOUT, 1000 * limit.count())) {
  if (!is_tcp_) return;
  const int on = 1;
  set_tcp_option(fd, TCP_KEEPIDLE, probe_period(limit).count());
  set_tcp_option(fd, TCP_KEEPINTVL, probe_period(limit).count());
  ::setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
}

// TCP_USER_TIMEOUT alone is wrong in two ways. It starts anew when something is sent, so it can
// take twice the limit. And it ends a connection whose peer answers but does not read.
void Keepalive::look() {
  const Deadline now = Clock::now();
  // If this machine was paused, its kernel has not listened either.
  const Seconds elapsed =
      std::min<Seconds>(now - std::exchange(last_look_, now), probe_period(limit_));
  tcp_info info{};
  socklen_t size = sizeof info;
  // Some sandboxes do not count packets, and report 0. There, only TCP_USER_TIMEOUT applies.
  if (!is_tcp_ || ::getsockopt(fd_, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      info.tcpi_segs_in == 0) {
    return;
  }
  if (std::exchange(packets_, info.tcpi_segs_in) == info.tcpi_segs_in) {
    silence_ += elapsed;
    return;
  }
  silence_ = Seconds(0);
  const bool is_held_up = info.tcpi_notsent_bytes != 0 || info.tcpi_backoff != 0;
  if (is_held_up) set_tcp_option(fd_, TCP_USER_TIMEOUT, INT_MAX);
}

Seconds Keepalive::silence() const {
  return silence_ >= std::max(limit_ / 2, 1.25 * probe_period(limit_)) ? silence_ : Seconds(0);
}

bool Keepalive::explains_end(int error) const {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
         error == EHOSTDOWN || silence() > Seconds(0);
}

}  // namespace cohort::detail
