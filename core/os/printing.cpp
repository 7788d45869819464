#include "os/printing.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <iostream>
#include <system_error>

#include "os/socket.hpp"

namespace cohort::detail {
namespace {

// The errno of a failed `write_unbuffered`, or 0.
std::atomic<int> unbuffered_loss = 0;

// The state of a C++ stream cannot be trusted, since programs set it to silence all ranks but one.
// But a stream either writes through the C stream, or keeps what it could not write and tries
// again.
std::optional<std::string> find_loss(const char* name, std::ostream& stream, std::FILE* file,
                                     int fd) {
  // Output to a descriptor that the program has closed does not count as lost.
  if (::fcntl(fd, F_GETFD) < 0) return std::nullopt;
  errno = 0;
  const bool is_stuck = stream.rdbuf() != nullptr && stream.rdbuf()->pubsync() != 0 && errno != 0;
  if (!is_stuck && std::fflush(file) == 0 && std::ferror(file) == 0) return std::nullopt;
  return errno != 0 ? name + (": " + std::generic_category().message(errno)) : name;
}

}  // namespace

void print_line(std::string_view message) noexcept {
  const auto part = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const std::array parts{part("cohort: "), part(message), part("\n")};
  [[maybe_unused]] const auto written = ::writev(STDERR_FILENO, parts.data(), parts.size());
}

void Log::write(int message_level, std::string_view message) const {
  if (message_level > level) return;
  const char* label = message_level == COHORT_LOG_WARNING ? "warning: "
                      : message_level == COHORT_LOG_DEBUG ? "debug: "
                                                          : "";
  print_line(label + std::string(message));
}

bool can_print(Seconds timeout) {
  return wait_for(STDERR_FILENO, POLLOUT, deadline_in(timeout)) == POLLOUT;
}

void flush_output() {
  std::cout.flush();
  std::clog.flush();
  std::fflush(nullptr);
}

void write_unbuffered(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = ::write(fd, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      wait_for(fd, POLLOUT, deadline_in(forever));
    } else if (errno != EINTR) {
      unbuffered_loss = errno;
      return;
    }
  }
}

std::optional<std::string> find_lost_output() {
  if (unbuffered_loss != 0 && ::fcntl(STDOUT_FILENO, F_GETFD) >= 0) {
    return "standard output: " + std::generic_category().message(unbuffered_loss);
  }
  if (auto loss = find_loss("standard output", std::cout, stdout, STDOUT_FILENO)) return loss;
  return find_loss("standard error", std::clog, stderr, STDERR_FILENO);
}

}  // namespace cohort::detail
