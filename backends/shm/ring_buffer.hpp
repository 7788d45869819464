// A byte stream in shared memory from one rank to another, for send and recv.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/shm/event_count.hpp"
#include "cohort/buffer.hpp"

namespace cohort::shm {

/// A view of a ring buffer with one writer and one reader. Its pages are touched only if it is
/// used.
class RingBuffer {
 public:
  /// The shared memory for one ring buffer. It shrinks as the number of ranks grows, so that those
  /// to and from one rank hold about 4 MiB at most.
  static std::size_t bytes_for(int ranks) {
    const std::size_t share = std::bit_floor((std::size_t{2} << 20U) / ranks);
    return sizeof(State) + std::clamp<std::size_t>(share, 4 << 10, 256 << 10);
  }

  /// Borrows `bytes_for(ranks)` bytes of shared memory, which are zero before their first use.
  RingBuffer(std::byte* memory, int ranks)
      : state_(*reinterpret_cast<State*>(memory)),
        ring_(memory + sizeof(State)),
        capacity_(bytes_for(ranks) - sizeof(State)) {}

  /// Returns once all of `data` is in the ring. Throws if the rank is aborted while it waits.
  void write(ConstBuffer data, const WaitState& wait_state) {
    const auto* from = static_cast<const std::byte*>(data.data());
    advance(state_.written, state_.read, capacity_, data.count(), wait_state,
            [&](std::byte* ring, std::size_t done, std::size_t size) {
              std::memcpy(ring, from + done, size);
            });
  }

  /// Returns once `data` is full. Throws if the rank is aborted while it waits.
  void read(Buffer data, const WaitState& wait_state) {
    auto* to = static_cast<std::byte*>(data.data());
    advance(state_.read, state_.written, 0, data.count(), wait_state,
            [&](std::byte* ring, std::size_t done, std::size_t size) {
              std::memcpy(to + done, ring, size);
            });
  }

 private:
  // The number of bytes that one side has moved so far.
  struct alignas(line_pair_bytes) Position : std::atomic<std::uint64_t> {};
  struct State {
    Position written;
    Position read;
    EventCount event;
  };

  // Moves `bytes` through the ring. This side may run `lead` bytes ahead of the other: the capacity
  // for the writer, and 0 for the reader. It copies at most a quarter of the ring at a time, so
  // that both sides can copy at once.
  template <class Copy>
  void advance(Position& ours, const Position& theirs, std::size_t lead, std::size_t bytes,
               const WaitState& wait_state, const Copy& copy) {
    std::uint64_t at = ours.load(std::memory_order_relaxed);
    for (std::size_t done = 0; done < bytes;) {
      std::size_t room = 0;
      state_.event.wait(wait_state, [&] {
        room = theirs.load(std::memory_order_acquire) + lead - at;
        return room != 0;
      });
      const std::size_t offset = at & (capacity_ - 1);
      const std::size_t size = std::min({bytes - done, room, capacity_ - offset, capacity_ / 4});
      copy(ring_ + offset, done, size);
      done += size;
      ours.store(at += size, std::memory_order_release);
      state_.event.notify_all();
    }
  }

  State& state_;
  std::byte* ring_;
  std::size_t capacity_;
};

}  // namespace cohort::shm
