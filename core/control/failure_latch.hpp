// Holds the first failure of a job, once this rank has learnt of it, and tracks whether the
// application has been told. Any thread may use it.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "control/failure.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

/// Undoes the call that returned it when it is dropped.
using Registration = std::shared_ptr<void>;

class FailureLatch {
 public:
  /// While it lives, cohort itself catches what this thread throws, so throwing the failure does
  /// not tell the application. That is always so on cohort's own threads.
  class CaughtInternally {
   public:
    CaughtInternally() noexcept { ++depth_; }
    CaughtInternally(const CaughtInternally&) = delete;
    CaughtInternally& operator=(const CaughtInternally&) = delete;
    ~CaughtInternally() { --depth_; }

   private:
    friend FailureLatch;
    static inline thread_local int depth_ = 0;
  };

  /// Runs the handlers of `on_failure`, and then shows the failure to all threads. Call it at most
  /// once.
  void set(const Failure& failure) {
    const std::lock_guard lock(mutex_);
    is_failing_ = true;
    for (const auto& handler : handlers_) handler();
    failure_ = failure;
    is_set_.store(true, std::memory_order_release);
  }

  [[nodiscard]] bool is_set() const noexcept { return is_set_.load(std::memory_order_acquire); }
  /// Whether it is set, or about to be. Work that ends from now on may have been aborted.
  [[nodiscard]] bool is_failing() const noexcept { return is_failing_; }
  /// Only once it is set.
  [[nodiscard]] const Failure& get() const noexcept { return failure_; }

  /// Throws the failure if there is one, and counts that as telling the application. It waits for
  /// one that is about to be set, since the abort may already have woken the application.
  void check() const {
    if (await_if_failing()) [[unlikely]]
      raise();
  }

  /// Whether it is set, after waiting for a failure that is about to be.
  [[nodiscard]] bool await_if_failing() const {
    if (!is_failing()) [[likely]]
      return false;
    while (!is_set()) std::this_thread::yield();
    return true;
  }

  [[noreturn]] void raise() const {
    mark_told();
    failure_.raise();
  }

  /// Notes that the application is being told in another way, such as by a stored exception.
  void mark_told() const noexcept {
    if (CaughtInternally::depth_ == 0 && !is_cohort_thread()) is_told_ = true;
  }

  [[nodiscard]] bool is_told() const noexcept { return is_told_; }

  /// `handler` runs when the latch is set, or at once if it has been. Each backend instance
  /// registers one that aborts it, which gets the calls in progress out of the backend.
  [[nodiscard]] Registration on_failure(std::function<void()> handler) {
    const std::lock_guard lock(mutex_);
    if (is_set()) handler();
    return {this,
            [this, entry = handlers_.insert(handlers_.end(), std::move(handler))](void* /*latch*/) {
              const std::lock_guard again(mutex_);
              handlers_.erase(entry);
            }};
  }

  /// Keeps the first error that arises as this rank closes its part, such as from a backend's
  /// `finalize`. Such an error does not fail the other ranks.
  void note_closing_error(const std::string& message, int rank) {
    const std::lock_guard lock(mutex_);
    if (closing_error_.message.empty()) closing_error_ = {Failure::Kind::other, rank, message};
  }

  /// For the end of a scope: throws the failure if the application has not been told of it, and
  /// otherwise the closing error, if there is one.
  void raise_if_untold() {
    if (!is_told_) check();
    raise_closing_error();
  }

  void raise_closing_error() {
    const std::lock_guard lock(mutex_);
    if (!closing_error_.message.empty()) std::exchange(closing_error_, {}).raise();
  }

 private:
  Failure failure_;
  std::atomic<bool> is_failing_ = false;
  std::atomic<bool> is_set_ = false;
  mutable std::atomic<bool> is_told_ = false;

  std::mutex mutex_;  // Held while handlers run, so that none runs after its registration ends.
  std::list<std::function<void()>> handlers_;
  Failure closing_error_;
};

}  // namespace cohort::detail
