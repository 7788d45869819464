// Owning file descriptors, and making sure that there are enough of them.
#pragma once

#include <utility>

namespace cohort::detail {

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  ~Fd() { reset(); }

  [[nodiscard]] int get() const noexcept { return fd_; }
  explicit operator bool() const noexcept { return fd_ >= 0; }
  int release() noexcept { return std::exchange(fd_, -1); }
  void reset(int fd = -1) noexcept;

 private:
  int fd_ = -1;
};

/// Opens /dev/null in the place of standard input, output or error if one is closed. Otherwise the
/// next socket would take its number, and receive whatever the program prints.
void open_standard_descriptors() noexcept;

/// Makes room for `count` more descriptors, and some hundreds for the application, by raising the
/// soft limit as far as the hard one allows. None of them will be 0, 1 or 2.
void reserve_descriptors(int count) noexcept;

}  // namespace cohort::detail
