#pragma once

#include <string>
#include <vector>

#include "util/environment.hpp"

namespace cohort::detail {

/// A command line and environment, laid out before a fork so that the child need not allocate.
class ProcessImage {
 public:
  ProcessImage(std::vector<std::string> command, const Environment& environment);
  ProcessImage(const ProcessImage&) = delete;
  ProcessImage& operator=(const ProcessImage&) = delete;

  /// Replaces this process. If that fails it says why, and exits with status 127.
  [[noreturn]] void exec() const noexcept;

 private:
  std::vector<std::string> command_;
  std::vector<std::string> variables_;
  std::vector<char*> arguments_;
  std::vector<char*> environment_;
  std::string complaint_;
};

/// Flushes the C and C++ streams, which a fork would double and `_exit` would lose.
void flush_output();

}  // namespace cohort::detail
