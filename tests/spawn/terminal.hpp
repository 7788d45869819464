// An interactive shell on a pseudo-terminal, for tests of job control.
#pragma once

#include <optional>
#include <string>

#include "support/command.hpp"

namespace cohort::test {

class Terminal {
 public:
  /// Starts bash, with `environment` set on top of this process's.
  explicit Terminal(Environment environment);

  /// Sends keys, such as a line or "\x1a" for Ctrl-Z. The terminal does not echo them.
  void type(const std::string& keys) const;

  /// Waits until the screen has shown `text` so many times. False after a minute.
  bool wait_for_output(const std::string& text, int times = 1);
  [[nodiscard]] const std::string& output() const { return output_; }

  /// Leaves the shell.
  Ended exit();

 private:
  detail::Fd keyboard_;
  detail::Fd device_;
  std::optional<Process> shell_;
  std::string output_;
};

}  // namespace cohort::test
