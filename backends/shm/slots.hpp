// The shared memory through which collectives move their data.
//
// A collective advances in steps. In each step a rank fills its outbox, passes the barrier, and
// reads the other ranks' outboxes. A small payload lies in the barrier's header, and a larger one
// in a slot. Each rank alternates between two slots, so it can fill one while slower ranks still
// read the other.
//
// Two ranks share just two slots, and each fills the one that it has read last. Its cache holds
// those lines already, so they cross between the cores once in a step instead of twice.
#pragma once

#include <algorithm>
#include <cstring>

#include "backends/shm/barrier.hpp"

namespace cohort::shm {

/// One rank's view of all ranks' slots.
class Slots {
 public:
  using Votes = Barrier::Votes;

  /// Up to this size, the barrier's header is a quicker way than a slot.
  static constexpr std::size_t small_bytes = 32 + 448;

  /// Large messages move in chunks of this size: small enough to stay in the level 2 cache, and
  /// large enough that each rank's slice of a chunk is worth a step.
  static std::size_t chunk_bytes_for(int ranks) {
    if (ranks == 2) return 256 << 10;  // Each has only one slot in its cache.
    return std::clamp<std::size_t>(static_cast<std::size_t>(ranks) * (8 << 10), 128 << 10,
                                   512 << 10);
  }
  /// The shared memory that the slots of so many ranks need.
  static std::size_t bytes_for(int ranks) { return stride_for(ranks) * ranks; }

  /// Borrows `wait_state`, and `bytes_for(ranks)` bytes of zeroed shared memory. No rank may take a
  /// step before all have made their view.
  Slots(std::byte* memory, int rank, int ranks, const WaitState& wait_state)
      : memory_(memory),
        stride_(stride_for(ranks)),
        rank_(rank),
        is_pair_(ranks == 2),
        wait_state_(wait_state),
        barrier_(&front(0).barrier, stride_, rank, ranks, wait_state) {
    // A page goes to the NUMA node of the rank that touches it first. The owner writes a slot
    // before others read it, but they may poll its headers at any time.
    front(rank).streamed.store(0, std::memory_order_relaxed);
  }

  /// Starts a collective. Its first step compares the signature, if there is one.
  void begin(const Call& call) noexcept { barrier_.compare_next(call.raw().signature); }

  /// Whether the barrier is a tree, so that `step` can give rank 0 something to do.
  [[nodiscard]] bool has_leader() const noexcept { return barrier_.is_tree(); }

  /// Where this rank writes its payload for the next step. `bytes` is at most a chunk and a half.
  /// It decides where the payload lies, so all ranks pass the same number to all of these methods.
  [[nodiscard]] std::byte* outbox(std::size_t bytes) const noexcept {
    return is_small(bytes) ? barrier_.next_payload() : slot(rank_, slot_steps_ + 1);
  }
  /// The payload that `rank` wrote for the last step. It is valid until this rank writes to its
  /// outbox. A rank reads its own only if that is in the barrier's header.
  [[nodiscard]] std::byte* inbox(int rank, std::size_t bytes) const noexcept {
    return is_small(bytes) ? barrier_.payload(rank) : slot(rank, slot_steps_);
  }

  /// Collective. Takes a step, as `Barrier` describes and throws. After a vote no slot may be read.
  template <class Action = void (*)()>
  Votes step(std::size_t bytes, bool vote = false, const Action& as_leader = [] {}) {
    barrier_.arrive(vote, as_leader);
    return end_step(bytes);
  }

  /// A step whose payload is one small value.
  template <class Value>
  Votes step_with(const Value& value, bool vote) {
    static_assert(sizeof value <= small_bytes);
    std::memcpy(outbox(sizeof value), &value, sizeof value);
    return step(sizeof value, vote);
  }
  /// The value that `rank` passed to the last step.
  template <class Value>
  [[nodiscard]] Value value_from(int rank) const noexcept {
    Value value{};
    count_access(inbox(rank, sizeof value), sizeof value);
    std::memcpy(&value, inbox(rank, sizeof value), sizeof value);
    return value;
  }

  /// A step in which the others begin to read this rank's slot while it still fills it.
  /// `fill(first, count)` writes that part of the outbox.
  template <class Fill>
  Votes stream_out(std::size_t bytes, std::size_t piece, const Fill& fill) {
    Front& ours = front(rank_);
    const std::uint64_t base = next_stream_base();
    for (std::size_t first = 0; first < bytes; first += piece) {
      fill(first, std::min(piece, bytes - first));
      if (first == 0) {
        barrier_.arrive(false, [] {});
        continue;
      }
      count_access(&ours.streamed, line_bytes);
      ours.streamed.store(base + std::min(first + piece, bytes), std::memory_order_release);
      ours.streamed_more.notify_all();
    }
    return end_step(bytes);
  }

  /// The same step for the other ranks. `drain(first, count)` reads that part of the inbox.
  template <class Drain>
  Votes stream_in(std::size_t bytes, std::size_t piece, int source, const Drain& drain) {
    const std::uint64_t base = next_stream_base();
    if (const Votes votes = step(bytes); votes != Votes::none) return votes;
    Front& theirs = front(source);
    std::uint64_t ready = std::min(piece, bytes);
    for (std::size_t done = 0;;) {
      if (ready != bytes) __builtin_prefetch(&theirs.streamed);
      drain(done, ready - done);
      if (ready == bytes) return Votes::none;
      done = ready;
      count_access(&theirs.streamed, line_bytes);
      theirs.streamed_more.wait(wait_state_, [&] {
        ready = theirs.streamed.load(std::memory_order_acquire);
        return ready > base + done;
      });
      ready = std::min<std::uint64_t>(ready - base, bytes);
    }
  }

  /// Wakes this rank if it sleeps in a step of so many ranks, so that it notices an abort.
  void wake(int ranks) noexcept {
    barrier_.wake();
    for (int source = 0; source < ranks; ++source) front(source).streamed_more.notify_all();
  }

 private:
  // The first page of a rank's memory. Its two slots follow.
  struct alignas(page_bytes) Front {
    Barrier::Place barrier;
    alignas(line_pair_bytes) std::atomic<std::uint64_t> streamed;  // It only grows.
    EventCount streamed_more;
  };
  static_assert(sizeof(Front) == page_bytes);

  // A copy takes twice as long if its source and destination lie at about the same offset in their
  // pages, and large buffers mostly start near the start of one.
  static constexpr std::size_t slot_offset = 15 * line_pair_bytes;

  static bool is_small(std::size_t bytes) noexcept { return bytes <= small_bytes; }
  static std::size_t stride_for(int ranks) {
    return page_bytes + (2 * (page_bytes + (chunk_bytes_for(ranks) * 3 / 2)));
  }

  [[nodiscard]] Front& front(int rank) const noexcept {
    return *reinterpret_cast<Front*>(memory_ + (rank * stride_));
  }
  [[nodiscard]] std::byte* slot(int rank, std::uint64_t slot_step) const noexcept {
    const auto odd = static_cast<int>(slot_step & 1U);
    const std::size_t slot_bytes = (stride_ - page_bytes) / 2;
    return memory_ + page_bytes + slot_offset +
           (is_pair_ ? (rank ^ odd) * stride_ : (rank * stride_) + (odd * slot_bytes));
  }

  // `streamed` counts from here in the next step, which keeps it above all of its earlier values.
  [[nodiscard]] std::uint64_t next_stream_base() const noexcept { return (steps_ + 1) << 20U; }

  Votes end_step(std::size_t bytes) {
    ++steps_;
    const Votes votes = barrier_.await_all();
    // After a vote or a mismatch, the ranks may differ on whether they have used a slot.
    if (!is_small(bytes) && votes == Votes::none) ++slot_steps_;
    return votes;
  }

  std::byte* memory_;
  std::size_t stride_;
  int rank_;
  bool is_pair_;
  const WaitState& wait_state_;
  Barrier barrier_;
  std::uint64_t steps_ = 0;
  std::uint64_t slot_steps_ = 0;  ///< The steps whose payloads lay in slots.
};

}  // namespace cohort::shm
