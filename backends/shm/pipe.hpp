// A byte stream from one rank to another, for send and recv. Its pages are touched only if it is
// used.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "backends/shm/bell.hpp"
#include "cohort/buffer.hpp"

namespace cohort::shm {

class Pipe {
 public:
  /// Smaller with more ranks, so that all of one rank's pipes hold about 4 MiB at most.
  static std::size_t bytes_for(int ranks) {
    const std::size_t share = std::bit_floor((std::size_t{2} << 20U) / ranks);
    return sizeof(State) + std::clamp<std::size_t>(share, 4 << 10, 256 << 10);
  }

  Pipe(std::byte* memory, int ranks)
      : state_(*reinterpret_cast<State*>(memory)),
        ring_(memory + sizeof(State)),
        capacity_(bytes_for(ranks) - sizeof(State)) {}

  void write(ConstBuffer data, const Patience& patience) {
    const auto* from = static_cast<const std::byte*>(data.data());
    advance(state_.written, state_.read, capacity_, data.count(), patience,
            [&](std::byte* ring, std::size_t done, std::size_t size) {
              std::memcpy(ring, from + done, size);
            });
  }

  void read(Buffer data, const Patience& patience) {
    auto* to = static_cast<std::byte*>(data.data());
    advance(state_.read, state_.written, 0, data.count(), patience,
            [&](std::byte* ring, std::size_t done, std::size_t size) {
              std::memcpy(to + done, ring, size);
            });
  }

 private:
  struct alignas(line_bytes) Position : std::atomic<std::uint64_t> {};
  struct State {
    Position written;
    Position read;
    Bell bell;
  };

  // This side may run `lead` bytes ahead of the other. Quarters of the ring keep both sides busy.
  template <class Copy>
  void advance(Position& ours, const Position& theirs, std::size_t lead, std::size_t bytes,
               const Patience& patience, const Copy& copy) {
    std::uint64_t at = ours.load(std::memory_order_relaxed);
    for (std::size_t done = 0; done < bytes;) {
      std::size_t room = 0;
      state_.bell.wait(patience, [&] {
        room = theirs.load(std::memory_order_acquire) + lead - at;
        return room != 0;
      });
      const std::size_t offset = at & (capacity_ - 1);
      const std::size_t size = std::min({bytes - done, room, capacity_ - offset, capacity_ / 4});
      copy(ring_ + offset, done, size);
      done += size;
      ours.store(at += size, std::memory_order_release);
      state_.bell.ring();
    }
  }

  State& state_;
  std::byte* ring_;
  std::size_t capacity_;
};

}  // namespace cohort::shm
