// The thread that writes a checkpoint in the background.
#pragma once

#include <functional>
#include <future>
#include <thread>

namespace cohort::detail {

class BackgroundWriter {
 public:
  /// Starts a thread for `write`, which must not throw.
  explicit BackgroundWriter(std::function<void()> write);
  BackgroundWriter(const BackgroundWriter&) = delete;
  BackgroundWriter& operator=(const BackgroundWriter&) = delete;
  /// Waits for it.
  ~BackgroundWriter();

  [[nodiscard]] bool is_done() const;

  /// Waits for the one that this process has started last.
  static void await_latest();

 private:
  std::shared_future<void> done_;
  std::thread thread_;
};

}  // namespace cohort::detail
