// Lets another thread end this process's start-up while it waits for other ranks.
#pragma once

#include <functional>
#include <string>

namespace cohort::detail {

/// A process has at most one at a time.
class InterruptibleStartup {
 public:
  /// `wake` gets the reason, on the interrupting thread. It ends the waits that do not poll.
  explicit InterruptibleStartup(std::function<void(const std::string& reason)> wake);
  InterruptibleStartup(const InterruptibleStartup&) = delete;
  InterruptibleStartup& operator=(const InterruptibleStartup&) = delete;
  ~InterruptibleStartup();

  /// Returns whether there was a start-up to interrupt.
  static bool interrupt(const std::string& reason);

  /// For a wait that polls: throws `Error` if the start-up has been interrupted.
  static void check();
};

}  // namespace cohort::detail
