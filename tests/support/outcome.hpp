// How a job that a test starts talks to the test: it prints lines, and waits for a file.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>

#include "cohort/error.hpp"

namespace cohort::test {

/// Prints a line in one write, so that the lines of several ranks do not mix.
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

/// Whether the test has made the file that RELEASE_FILE names, to let the job go on.
inline bool is_released() {
  const char* const release = std::getenv("RELEASE_FILE");
  return release == nullptr || std::filesystem::exists(release);
}

inline void await_release() {
  while (!is_released()) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

}  // namespace cohort::test
