#include "os/process.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "os/fd.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

struct ProcessStat {
  char state = 'X';
  pid_t parent = 0;
};

ProcessStat read_stat(pid_t pid) noexcept {
  std::array<char, 128> text{};
  std::snprintf(text.data(), text.size(), "/proc/%d/stat", pid);
  const Fd file(::open(text.data(), O_RDONLY | O_CLOEXEC));
  const ssize_t size = ::read(file.get(), text.data(), text.size() - 1);
  // The file starts "PID (NAME) STATE PARENT", and the name may hold any character.
  const std::string_view start(text.data(), std::max<ssize_t>(size, 0));
  const auto name_end = start.rfind(')');
  if (name_end == start.npos || name_end + 3 >= start.size()) return {};
  return {start[name_end + 2], static_cast<pid_t>(std::strtol(&text[name_end + 3], nullptr, 10))};
}

}  // namespace

ProcessImage::ProcessImage(std::vector<std::string> command, const Environment& environment)
    : command_(std::move(command)), arguments_(pointers_to(command_)) {
  for (const auto& [name, value] : environment) variables_.push_back(name + '=' + value);
  environment_ = pointers_to(variables_);
  if (!command_.empty()) complaint_ = "cohort: cannot run " + quote(command_[0]);
}

int ProcessImage::exec() const noexcept {
  ::execvpe(arguments_[0], arguments_.data(), environment_.data());
  std::perror(complaint_.c_str());
  return 127;
}

pid_t fork_with_signals_blocked(sigset_t& mask, pid_t (*fork)()) noexcept {
  sigset_t all;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &mask);
  const pid_t pid = fork();
  if (pid != 0) ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  return pid;
}

ProcessState state_of(pid_t pid) noexcept {
  const char state = read_stat(pid).state;
  if (state == 'Z' || state == 'X') return ProcessState::ended;
  return state == 'T' ? ProcessState::stopped : ProcessState::running;
}

pid_t parent_of(pid_t pid) noexcept { return read_stat(pid).parent; }

}  // namespace cohort::detail
