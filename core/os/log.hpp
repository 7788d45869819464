// Prints lines on standard error. Each is one write with no lock, so ranks do not interleave and a
// forked worker cannot inherit a held mutex.
#pragma once

#include <string_view>

#include "cohort/plugin.h"

namespace cohort::detail {

/// Writes "cohort: " and the message.
void print_line(std::string_view message) noexcept;

/// Prints the messages that the `log` setting asks for.
struct Log {
  int level = COHORT_LOG_WARNING;

  void write(int message_level, std::string_view message) const;
  void warning(std::string_view message) const { write(COHORT_LOG_WARNING, message); }
  void debug(std::string_view message) const { write(COHORT_LOG_DEBUG, message); }
};

}  // namespace cohort::detail
