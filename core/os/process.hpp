// Starts processes, and reads their state from /proc.
#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <csignal>
#include <string>
#include <vector>

#include "os/environment.hpp"

namespace cohort::detail {

/// A command line and environment, laid out before a fork so that the child need not allocate.
class ProcessImage {
 public:
  ProcessImage(std::vector<std::string> command, const Environment& environment);
  ProcessImage(const ProcessImage&) = delete;
  ProcessImage& operator=(const ProcessImage&) = delete;

  /// Replaces this process. If that fails it says why, and returns the status that a shell gives
  /// for a program that it cannot run.
  [[nodiscard]] int exec() const noexcept;

 private:
  std::vector<std::string> command_;
  std::vector<std::string> variables_;
  std::vector<char*> arguments_;
  std::vector<char*> environment_;
  std::string complaint_;
};

/// Calls `fork`, or a function like it. The child starts with all signals blocked, so that none
/// runs one of the parent's handlers there. `mask` is set to the caller's signal mask.
pid_t fork_with_signals_blocked(sigset_t& mask, pid_t (*fork)() = ::fork) noexcept;

/// A zombie has ended. A process that a debugger holds counts as running.
enum class ProcessState { running, stopped, ended };

ProcessState state_of(pid_t pid) noexcept;

/// 0 for a process that is gone.
pid_t parent_of(pid_t pid) noexcept;

}  // namespace cohort::detail
