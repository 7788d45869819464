// Flushes standard output and standard error, and finds out whether what was printed has arrived.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "cohort/types.hpp"

namespace cohort::detail {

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
