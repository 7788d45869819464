// Prints cohort's own lines, flushes the standard streams, and finds out whether what was printed
// has arrived.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cohort/plugin.h"
#include "cohort/types.hpp"

namespace cohort::detail {

/// Writes "cohort: " and the message to standard error. It is one write with no lock, so ranks do
/// not interleave and a forked worker cannot inherit a held mutex.
void print_line(std::string_view message) noexcept;

/// Prints the messages that the `log` setting asks for.
struct Log {
  int level = COHORT_LOG_WARNING;

  void write(int message_level, std::string_view message) const;
  void warning(std::string_view message) const { write(COHORT_LOG_WARNING, message); }
  void debug(std::string_view message) const { write(COHORT_LOG_DEBUG, message); }
};

/// Whether standard error takes a line within `timeout`: its reader has neither stalled nor gone.
bool can_print(Seconds timeout);

/// Flushes the C and C++ streams, whose contents a fork would double and `_exit` would lose.
void flush_output();

/// Writes to standard output or a copy of it, bypassing the C and C++ streams. A failure is
/// reported by `find_lost_output`.
void write_unbuffered(int fd, std::string_view text);

/// Flushes standard output and standard error. If a write to one has ever failed, returns which
/// and, if that is still known, why: "standard output: No space left on device".
std::optional<std::string> find_lost_output();

}  // namespace cohort::detail
