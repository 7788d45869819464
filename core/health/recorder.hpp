// The flight recorder: the last calls of one queue, and whether the latest is still in progress.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "cohort/plugin.h"
#include "cohort/types.hpp"
#include "control/messages.hpp"

namespace cohort::detail {

/// A call as the server is told of it. `details` are further arguments, in words.
PastCall describe_call(std::uint64_t number, const cohort_signature& signature, const char* file,
                       int line, const std::string& details);

/// The name that the application has given a group. Any thread may use it.
class GroupName {
 public:
  void set(std::string name) {
    const std::lock_guard lock(mutex_);
    name_ = std::move(name);
  }
  [[nodiscard]] std::string get() const {
    const std::lock_guard lock(mutex_);
    return name_;
  }

 private:
  mutable std::mutex mutex_;
  std::string name_;
};

/// One thread at a time records calls, without a lock or a clock. The watchdog reads them.
class Recorder {
 public:
  /// `identity` says which queue this is; its `call` and `seconds` are unused.
  explicit Recorder(CallWait identity, const GroupName* name = nullptr)
      : identity_(std::move(identity)), name_(name) {}

  /// A second recorder for a queue whose calls return before a device has run them. It shows the
  /// oldest call that is still on the device, so that the watchdog enforces that call's timeout.
  explicit Recorder(const Recorder* queue)
      : identity_(queue->identity_), name_(queue->name_), primary_(queue) {}

  /// Notes that the next call has begun, and gives its signature that call's number.
  void enter(cohort_signature& signature, const CallOptions& options, Seconds timeout) noexcept {
    const std::uint64_t number = entered_.load(std::memory_order_relaxed) + 1;
    const auto words = std::bit_cast<Words>(signature);
    signature.sequence = static_cast<std::uint32_t>(number);
    Entry& entry = ring_[number % ring_.size()];
    entry.signature[0].store(words[0], std::memory_order_relaxed);
    entry.signature[1].store(words[1], std::memory_order_relaxed);
    entry.signature[2].store(words[2], std::memory_order_relaxed);
    entry.file.store(options.file, std::memory_order_relaxed);
    entry.line.store(options.line, std::memory_order_relaxed);
    timeout_.store(timeout.count(), std::memory_order_relaxed);
    entered_.store(number, std::memory_order_release);
  }

  /// Notes that the call in progress has ended.
  void finish() noexcept {
    finished_.store(entered_.load(std::memory_order_relaxed), std::memory_order_release);
  }

  /// Gives the next call this number.
  void skip_to(std::uint64_t number) noexcept {
    finished_.store(number - 1, std::memory_order_release);
    entered_.store(number - 1, std::memory_order_release);
  }

  /// Whether the next calls' time runs only while a thread of this rank waits for async calls.
  void set_timed_by_waits(bool is_so) noexcept {
    is_timed_by_waits_.store(is_so, std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_timed_by_waits() const noexcept { return is_timed_by_waits_; }

  /// The thread that the next call blocks, or 0 for an async call.
  void set_caller(pid_t thread) noexcept { caller_.store(thread, std::memory_order_relaxed); }
  [[nodiscard]] pid_t caller() const noexcept { return caller_; }

  /// Keeps the call on which the ranks differ in the history, with all of its arguments, however
  /// many calls have followed it.
  void keep_mismatch(PastCall call);
  [[nodiscard]] bool has_mismatch() const;

  /// The value of `CoordinatorWait::names`, or none while the Coordinator waits for nothing.
  using PendingNames = std::function<std::optional<std::vector<std::uint64_t>>()>;

  /// Marks these calls as a Coordinator's rounds. Those go on even in a deadlock, so they do not
  /// count as progress. Any thread may call `names` until it is replaced.
  void set_coordinator(PendingNames names, Seconds stall_warning);
  [[nodiscard]] bool is_coordinator() const noexcept { return stall_warning_ >= 0; }
  /// The tensors that the Coordinator waits for, if any.
  [[nodiscard]] std::optional<CoordinatorWait> coordinator_wait() const;
  /// The Coordinator's own time, or else `usual`.
  [[nodiscard]] Seconds stall_warning(Seconds usual) const noexcept {
    return is_coordinator() ? Seconds(stall_warning_) : usual;
  }

  /// For calls that cohort makes on a user's behalf: says what the call with a number is for, such
  /// as "bucket 2 of step 41". The number 0 asks about the present. Any thread may call `labeller`
  /// until it is replaced.
  using Labeller = std::function<std::string(std::uint64_t number)>;
  void set_labeller(Labeller labeller);
  [[nodiscard]] std::string label(std::uint64_t number) const;

  /// The number of calls begun. Calls are numbered from 1.
  [[nodiscard]] std::uint64_t entered() const noexcept {
    return entered_.load(std::memory_order_acquire);
  }
  /// The number of a recent call, of which its signature holds only the lower bits.
  [[nodiscard]] std::uint64_t number_of(const cohort_signature& signature) const noexcept {
    const std::uint64_t last = entered();
    return last - static_cast<std::uint32_t>(last - signature.sequence);
  }
  /// The number of the call in progress, or 0.
  [[nodiscard]] std::uint64_t in_progress() const noexcept {
    const std::uint64_t number = entered();
    return finished_.load(std::memory_order_acquire) < number ? number : 0;
  }
  /// Of the latest call.
  [[nodiscard]] Seconds timeout() const noexcept {
    return Seconds(timeout_.load(std::memory_order_relaxed));
  }
  [[nodiscard]] const CallWait& identity() const noexcept { return identity_; }
  /// False for the second recorder of a queue.
  [[nodiscard]] bool is_primary() const noexcept { return primary_ == this; }

  /// The last few calls, oldest first.
  [[nodiscard]] std::vector<PastCall> history() const;

  /// One of the last calls, as the server is told that it has waited so long.
  [[nodiscard]] CallWait wait_in(std::uint64_t number, Seconds waited) const;

 private:
  using Words = std::array<std::uint64_t, 3>;
  struct Entry {
    std::array<std::atomic<std::uint64_t>, 3> signature{};
    std::atomic<const char*> file = nullptr;
    std::atomic<int> line = 0;
  };

  CallWait identity_;
  const GroupName* name_;
  const Recorder* primary_ = this;
  std::array<Entry, 64> ring_;
  std::atomic<std::uint64_t> entered_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::atomic<double> timeout_ = 0;
  std::atomic<double> stall_warning_ = -1;
  std::atomic<pid_t> caller_ = 0;
  std::atomic<bool> is_timed_by_waits_ = false;

  mutable std::mutex mutex_;  // Guards the rest.
  Labeller labeller_;
  PendingNames pending_names_;
  std::optional<PastCall> mismatch_;
};

}  // namespace cohort::detail
