// The flight recorder of one queue of calls.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <bit>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cohort/plugin.h"
#include "cohort/types.hpp"
#include "control/messages.hpp"

namespace cohort::detail {

/// What a call is for, where its operation does not say. It is the low half of a signature's flags.
enum class Purpose : std::uint8_t { plain, list, new_group, split, allocate, results, value };
inline constexpr std::uint8_t purpose_mask = 0x0F;
inline constexpr std::uint8_t on_device_flag = 0x10;

/// A call in words, without its number and place.
PastCall describe_call(const cohort_signature& signature);

/// "train.cpp:40"
std::string name_place(const char* file, int line);

/// What the application calls a group. Any thread may use it.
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

/// One thread at a time writes it, without a lock or a clock; the watchdog reads it.
class Recorder {
 public:
  /// A backlog's recorder holds only the oldest of a channel's calls that have returned but are
  /// still on a GPU.
  enum class Role : std::uint8_t { channel, backlog };

  /// `identity` says whose calls these are; its `call` and `seconds` are unused.
  explicit Recorder(Wait identity, std::shared_ptr<const GroupName> name = nullptr)
      : identity_(std::move(identity)), name_(std::move(name)) {}

  /// For the same calls as `channel`, which must outlive the calls that this one shows.
  Recorder(const Recorder& channel, Role role)
      : identity_(channel.identity_), name_(channel.name_), role_(role), channel_(&channel) {}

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

  void finish() noexcept {
    finished_.store(entered_.load(std::memory_order_relaxed), std::memory_order_release);
  }

  /// The thread that the next call holds up, or 0 for a queued call.
  void set_caller(pid_t thread) noexcept { caller_.store(thread, std::memory_order_relaxed); }
  [[nodiscard]] pid_t caller() const noexcept { return caller_; }

  /// The value of `NamedWait::names`, or none while the coordinator waits for nothing.
  using PendingNames = std::function<std::optional<std::vector<std::uint64_t>>()>;

  /// Says that these calls are a coordinator's rounds, which go on while the application gets
  /// nowhere. Any thread may call `names` until it is replaced.
  void set_idling(PendingNames names);
  [[nodiscard]] bool is_idling() const noexcept { return idling_; }
  [[nodiscard]] std::optional<NamedWait> named_wait() const;

  /// Gives the next call this number.
  void skip_to(std::uint64_t number) noexcept {
    finished_.store(number - 1, std::memory_order_release);
    entered_.store(number - 1, std::memory_order_release);
  }

  /// Keeps a call in the history, however many have followed it.
  void pin(PastCall call);
  [[nodiscard]] bool has_pin() const;

  /// Adds to the current call's arguments what its signature holds only as a digest.
  void annotate(std::string details);

  /// For calls that cohort makes on a user's behalf: says what the call with a number is for, in
  /// warnings and errors. Any thread may call `subject` until it is replaced.
  using Subject = std::function<std::string(std::uint64_t number)>;
  void set_subject(Subject subject);
  /// Its text, or nothing. The number 0 asks what all calls are for at present.
  [[nodiscard]] std::string subject(std::uint64_t number) const;

  /// Replaces the scope's `stall_warning` for these calls.
  void set_stall_warning(Seconds after) noexcept { stall_warning_ = after.count(); }
  [[nodiscard]] Seconds stall_warning(Seconds usual) const noexcept {
    const double own = stall_warning_;
    return own < 0 ? usual : Seconds(own);
  }

  /// The number of calls begun.
  [[nodiscard]] std::uint64_t entered() const noexcept {
    return entered_.load(std::memory_order_acquire);
  }
  /// The number of the call in progress, or 0.
  [[nodiscard]] std::uint64_t in_progress() const noexcept {
    const std::uint64_t number = entered();
    return finished_.load(std::memory_order_acquire) < number ? number : 0;
  }
  [[nodiscard]] Seconds timeout() const noexcept {
    return Seconds(timeout_.load(std::memory_order_relaxed));
  }
  [[nodiscard]] const Wait& identity() const noexcept { return identity_; }

  [[nodiscard]] Role role() const noexcept { return role_; }

  /// The last few calls, oldest first.
  [[nodiscard]] std::vector<PastCall> history() const;

  /// One of the last calls, as a wait.
  [[nodiscard]] Wait wait_in(std::uint64_t number, Seconds waited) const;

 private:
  using Words = std::array<std::uint64_t, 3>;
  struct Entry {
    std::array<std::atomic<std::uint64_t>, 3> signature{};
    std::atomic<const char*> file = nullptr;
    std::atomic<int> line = 0;
  };

  Wait identity_;
  std::shared_ptr<const GroupName> name_;
  Role role_ = Role::channel;
  const Recorder* channel_ = this;
  std::array<Entry, 64> ring_;
  std::atomic<std::uint64_t> entered_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::atomic<double> timeout_ = 0;
  std::atomic<double> stall_warning_ = -1;
  std::atomic<pid_t> caller_ = 0;
  std::atomic<bool> idling_ = false;
  mutable std::mutex annotating_;
  Subject subject_;
  PendingNames pending_names_;
  std::pair<std::uint64_t, std::string> annotation_;
  std::optional<PastCall> pinned_;
};

}  // namespace cohort::detail
