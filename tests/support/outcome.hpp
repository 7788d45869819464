// How the fault programs tell their test what happened: one line per rank, in one write.
#pragma once

#include <unistd.h>

#include <chrono>
#include <string>

#include "cohort/error.hpp"

namespace cohort::test {

inline void say(const std::string& line) {
  const std::string text = line + '\n';
  [[maybe_unused]] const auto written = ::write(STDOUT_FILENO, text.data(), text.size());
}

/// On a clock that all processes of a machine share.
inline long microseconds_now() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

/// "<who> caught PeerError blaming 1 at <time>: <message>"
inline void say_caught(const std::string& who, const Error& error) {
  const char* type = dynamic_cast<const MismatchError*>(&error)  ? "MismatchError"
                     : dynamic_cast<const PeerError*>(&error)    ? "PeerError"
                     : dynamic_cast<const TimeoutError*>(&error) ? "TimeoutError"
                     : dynamic_cast<const SpawnError*>(&error)   ? "SpawnError"
                                                                 : "Error";
  say(who + " caught " + type + " blaming " + std::to_string(error.rank()) + " at " +
      std::to_string(microseconds_now()) + ": " + error.what());
}

}  // namespace cohort::test
