// The owner of a file descriptor, and an eventfd by which one thread wakes another.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace cohort::opencl {

[[noreturn]] inline void throw_errno(const std::string& what, int code = errno) {
  throw std::system_error(code, std::generic_category(), what);
}

/// Whether the system call that has just failed should simply be tried again later.
inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

/// Sleeps until a descriptor is ready, a signal arrives or the time is up. -1 means no limit.
inline void poll_descriptors(std::vector<pollfd>& descriptors, int milliseconds) {
  if (::poll(descriptors.data(), descriptors.size(), milliseconds) < 0 && errno != EINTR)
    throw_errno("poll failed");
}

class Descriptor {
 public:
  Descriptor() = default;
  /// Takes what `function` has returned, and throws if that is an error.
  Descriptor(int number, const char* function) : number_(number) {
    if (const int code = errno; number < 0) throw_errno(function + std::string(" failed"), code);
  }
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (is_open()) ::close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] bool is_open() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// Any thread may wake, and one thread waits. A wake that comes before the wait ends it at once.
class Wakeup {
 public:
  void wake() const noexcept { ::eventfd_write(counter_.get(), 1); }

  /// Also returns when one of the other descriptors is ready.
  void wait(int milliseconds, std::vector<pollfd> others = {}) const {
    others.push_back({counter_.get(), POLLIN, 0});
    poll_descriptors(others, milliseconds);
    if (eventfd_t count = 0; others.back().revents != 0) ::eventfd_read(counter_.get(), &count);
  }

 private:
  Descriptor counter_{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"};
};

}  // namespace cohort::opencl
