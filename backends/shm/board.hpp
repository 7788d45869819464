// Where the collectives meet. They advance in steps: each rank fills its slot, raises its flag,
// waits for all the others' and reads their slots. A rank has two slots and alternates, so it can
// fill the next while slower ranks still read the last.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/shm/bell.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

class Board {
 public:
  /// Large messages move in pieces of this size: small enough to stay in the level 2 cache, and
  /// large enough that a rank's share of one is worth a step.
  static std::size_t piece_bytes_for(int ranks) {
    return std::clamp<std::size_t>(static_cast<std::size_t>(ranks) * (8 << 10), 128 << 10,
                                   512 << 10);
  }
  static std::size_t bytes_for(int ranks) {
    return sizeof(Bell) + (2 * slot_bytes_for(ranks) * ranks);
  }

  Board(std::byte* memory, int rank, int ranks, const Patience& patience)
      : bell_(*reinterpret_cast<Bell*>(memory)),
        slots_(memory + sizeof(Bell)),
        slot_bytes_(slot_bytes_for(ranks)),
        rank_(rank),
        ranks_(ranks),
        patience_(patience) {}

  /// Starts a collective. Its first step compares the signature, if there is one.
  void begin(const Call& call) noexcept { signature_ = call.raw().signature; }

  /// Where to put `bytes` for the next step: up to a piece and a half. All ranks name the same
  /// size.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const noexcept {
    return payload(slot(rank_, step_ + 1), bytes);
  }
  /// What a rank put there for the last step.
  [[nodiscard]] const std::byte* inbox(int rank, std::size_t bytes) const noexcept {
    return payload(slot(rank, step_), bytes);
  }

  /// Takes a step, and returns how many ranks set `mark` in it.
  int step(bool mark = false) {
    if (patience_.aborted.load(std::memory_order_relaxed)) throw std::runtime_error("aborted");
    const cohort_signature* signature = std::exchange(signature_, nullptr);
    Header& ours = *slot(rank_, ++step_);
    if (signature != nullptr) ours.signature = *signature;
    ours.mark = mark ? 1 : 0;
    ours.step.store(step_, std::memory_order_release);

    int marks = mark ? 1 : 0;
    bool differs = false;
    int next = 0;
    bell_.wait(patience_, [&] {
      for (; next < ranks_; ++next) {
        if (next == rank_) continue;
        const Header& theirs = *slot(next, step_);
        if (theirs.step.load(std::memory_order_acquire) != step_) return false;
        marks += static_cast<int>(theirs.mark);
        differs = differs || (signature != nullptr &&
                              std::memcmp(&theirs.signature, signature, sizeof *signature) != 0);
      }
      return true;
    });
    // Sleepers can go on only once all flags are up, and the last rank to raise one never sleeps.
    bell_.ring();
    // Everyone is done with the other slot, so its line can be won back before it is needed.
    slot(rank_, step_ + 1)->mark = 0;
    if (differs) throw SignatureMismatch();
    return marks;
  }

  void wake() noexcept { bell_.ring(); }

 private:
  // One cache line, so that the flag brings the signature and a small payload with it.
  struct Header {
    std::atomic<std::uint32_t> step;
    std::uint32_t mark;
    cohort_signature signature;
    std::array<std::byte, 32> small;
  };
  static_assert(sizeof(Header) == 64);

  static std::size_t slot_bytes_for(int ranks) {
    return (2 * line_bytes) + (piece_bytes_for(ranks) * 3 / 2);
  }

  [[nodiscard]] Header* slot(int rank, std::uint32_t step) const noexcept {
    return reinterpret_cast<Header*>(slots_ + (((2 * rank) + (step & 1U)) * slot_bytes_));
  }
  static std::byte* payload(Header* header, std::size_t bytes) noexcept {
    return bytes <= sizeof header->small ? header->small.data()
                                         : reinterpret_cast<std::byte*>(header) + line_bytes;
  }

  Bell& bell_;
  std::byte* slots_;
  std::size_t slot_bytes_;
  int rank_;
  int ranks_;
  const Patience& patience_;
  std::uint32_t step_ = 0;
  const cohort_signature* signature_ = nullptr;
};

}  // namespace cohort::shm
