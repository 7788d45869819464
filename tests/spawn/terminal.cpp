#include "terminal.hpp"

#include <fcntl.h>
#include <poll.h>
#include <pty.h>
#include <unistd.h>

#include <array>

#include "os/socket.hpp"
#include "os/system.hpp"

namespace cohort::test {

Terminal::Terminal(Environment environment) {
  std::array<int, 2> ends{};
  if (::openpty(&ends[0], &ends[1], nullptr, nullptr, nullptr) != 0) detail::throw_errno("openpty");
  keyboard_.reset(ends[0]);
  device_.reset(ends[1]);
  for (const int end : ends) ::fcntl(end, F_SETFD, FD_CLOEXEC);
  termios modes{};
  ::tcgetattr(device_.get(), &modes);
  modes.c_lflag = (modes.c_lflag & ~ECHO) | NOFLSH;
  ::tcsetattr(device_.get(), TCSANOW, &modes);
  environment["HISTFILE"] = "";
  // The process leads a session, so the first terminal that it opens becomes that session's.
  shell_.emplace(std::vector<std::string>{"env", "--default-signal", "sh", "-c",
                                          R"(exec bash --norc --noediting -i <>"$0" >&0 2>&0)",
                                          ::ttyname(device_.get())},
                 environment);
}

void Terminal::type(const std::string& keys) const {
  if (::write(keyboard_.get(), keys.data(), keys.size()) < 0) detail::throw_errno("cannot type");
}

bool Terminal::wait_for_output(const std::string& text, int times) {
  const auto deadline = detail::deadline_in(std::chrono::minutes(1));
  while (occurrences(output_, text) < times) {
    if (!detail::wait_for(keyboard_.get(), POLLIN, deadline)) return false;
    std::array<char, 4096> chunk{};
    const ssize_t got = ::read(keyboard_.get(), chunk.data(), chunk.size());
    if (got <= 0) return false;
    output_.append(chunk.data(), got);
  }
  return true;
}

Ended Terminal::exit() {
  type("exit\n");
  return shell_->wait();
}

}  // namespace cohort::test
