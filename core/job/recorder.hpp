// The flight recorder of one queue of calls.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <functional>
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

/// One thread at a time writes it, without a lock or a clock; the watchdog reads it.
class Recorder {
 public:
  /// A backlog's recorder holds only the oldest of a channel's calls that have returned but are
  /// still on a GPU.
  enum class Role : std::uint8_t { channel, backlog };

  /// `identity` says whose calls these are; its `call` and `seconds` are unused.
  explicit Recorder(Wait identity, Role role = Role::channel)
      : identity_(std::move(identity)), role_(role) {}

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

  /// Whether the next calls hold up the thread that makes them, unlike queued ones.
  void set_blocking(bool blocking) noexcept {
    blocking_.store(blocking, std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_blocking() const noexcept { return blocking_; }

  /// Says that these calls go on while the application gets nowhere, as a coordinator's rounds do.
  void set_idling() noexcept { idling_ = true; }
  [[nodiscard]] bool is_idling() const noexcept { return idling_; }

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

  /// For calls that cohort makes on a user's behalf: says what they are for, in warnings and
  /// errors. Any thread may call `subject` until it is replaced.
  void set_subject(std::function<std::string()> subject);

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
  Role role_;
  std::array<Entry, 64> ring_;
  std::atomic<std::uint64_t> entered_ = 0;
  std::atomic<std::uint64_t> finished_ = 0;
  std::atomic<double> timeout_ = 0;
  std::atomic<double> stall_warning_ = -1;
  std::atomic<bool> blocking_ = false;
  std::atomic<bool> idling_ = false;
  mutable std::mutex annotating_;
  std::function<std::string()> subject_;
  std::pair<std::uint64_t, std::string> annotation_;
  std::optional<PastCall> pinned_;
};

}  // namespace cohort::detail
