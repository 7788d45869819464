// The shared memory through which collectives move their data.
//
// A collective advances in steps. In each step a rank fills its own slot, stores the step's number
// in the slot's header, waits until all other ranks have done the same, and reads their slots. Each
// rank alternates between two slots, so it can fill one while slower ranks still read the other.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/shm/event_count.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

/// One rank's view of all ranks' slots.
class Slots {
 public:
  /// Large messages move in chunks of this size: small enough to stay in the level 2 cache, and
  /// large enough that each rank's slice of a chunk is worth a step.
  static std::size_t chunk_bytes_for(int ranks) {
    return std::clamp<std::size_t>(static_cast<std::size_t>(ranks) * (8 << 10), 128 << 10,
                                   512 << 10);
  }
  /// The shared memory that the slots of so many ranks need.
  static std::size_t bytes_for(int ranks) {
    return sizeof(EventCount) + (2 * slot_bytes_for(ranks) * ranks);
  }

  /// Borrows `wait_state`, and `bytes_for(ranks)` bytes of zeroed shared memory.
  Slots(std::byte* memory, int rank, int ranks, const WaitState& wait_state)
      : event_(*reinterpret_cast<EventCount*>(memory)),
        memory_(memory + sizeof(EventCount)),
        slot_bytes_(slot_bytes_for(ranks)),
        rank_(rank),
        ranks_(ranks),
        wait_state_(wait_state) {}

  /// Starts a collective. Its first step compares the signature, if there is one.
  void begin(const Call& call) noexcept { signature_ = call.raw().signature; }

  /// Where this rank writes its payload for the next step. `bytes` is at most a chunk and a half.
  /// It decides where in the slot the payload lies, so readers must pass the same number to
  /// `inbox`.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const noexcept {
    return payload(slot(rank_, step_ + 1), bytes);
  }
  /// The payload that `rank` wrote for the step that has just been taken.
  [[nodiscard]] const std::byte* inbox(int rank, std::size_t bytes) const noexcept {
    return payload(slot(rank, step_), bytes);
  }

  /// Collective. Takes a step, and returns the number of ranks that passed true for `vote`. Throws
  /// `SignatureMismatch` if the ranks' signatures differ, and `std::runtime_error` after an abort.
  int step(bool vote = false) {
    if (wait_state_.aborted.load(std::memory_order_relaxed)) throw std::runtime_error("aborted");
    const cohort_signature* signature = std::exchange(signature_, nullptr);
    Header& ours = *slot(rank_, ++step_);
    if (signature != nullptr) ours.signature = *signature;
    ours.vote = vote ? 1 : 0;
    ours.step.store(step_, std::memory_order_release);

    int votes = vote ? 1 : 0;
    bool differs = false;
    int next = 0;
    event_.wait(wait_state_, [&] {
      for (; next < ranks_; ++next) {
        if (next == rank_) continue;
        const Header& theirs = *slot(next, step_);
        if (theirs.step.load(std::memory_order_acquire) != step_) return false;
        votes += static_cast<int>(theirs.vote);
        differs = differs || (signature != nullptr &&
                              std::memcmp(&theirs.signature, signature, sizeof *signature) != 0);
      }
      return true;
    });
    // One notification after the wait is enough: sleepers can go on only once all ranks have
    // arrived, and the last rank to arrive never sleeps.
    event_.notify_all();
    // All ranks have finished reading this rank's other slot. Writing to it now takes ownership of
    // its cache line, so that the next step does not have to wait for that.
    slot(rank_, step_ + 1)->vote = 0;
    if (differs) throw SignatureMismatch();
    return votes;
  }

  /// Wakes the ranks that sleep in `step`, so that an aborted one notices the abort.
  void wake_all() noexcept { event_.notify_all(); }

 private:
  // The header is one cache line, so a reader that sees the step's number has also fetched the
  // signature and a small payload.
  struct Header {
    std::atomic<std::uint32_t> step;
    std::uint32_t vote;
    cohort_signature signature;
    std::array<std::byte, 32> inline_payload;
  };
  static_assert(sizeof(Header) == 64);

  static std::size_t slot_bytes_for(int ranks) {
    return (2 * line_pair_bytes) + (chunk_bytes_for(ranks) * 3 / 2);
  }

  [[nodiscard]] Header* slot(int rank, std::uint32_t step) const noexcept {
    return reinterpret_cast<Header*>(memory_ + (((2 * rank) + (step & 1U)) * slot_bytes_));
  }
  static std::byte* payload(Header* header, std::size_t bytes) noexcept {
    return bytes <= sizeof header->inline_payload
               ? header->inline_payload.data()
               : reinterpret_cast<std::byte*>(header) + line_pair_bytes;
  }

  EventCount& event_;
  std::byte* memory_;
  std::size_t slot_bytes_;
  int rank_;
  int ranks_;
  const WaitState& wait_state_;
  std::uint32_t step_ = 0;
  const cohort_signature* signature_ = nullptr;
};

}  // namespace cohort::shm
