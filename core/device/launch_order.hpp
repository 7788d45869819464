// The one order in which a rank puts calls on its device, across all groups and streams. A library
// such as NCCL can deadlock unless a device runs its calls one after another, and any two ranks
// make the calls that they share in the same order. This file also counts what lets the ranks
// verify the latter.
#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

#include "call/request.hpp"
#include "call/topology.hpp"
#include "device/device_runtime.hpp"

namespace cohort::detail {

/// Where a call stands among those of its rank.
struct Position {
  /// For a collective. Over its ranks these add up to 0 if each pair has made equally many.
  std::uint64_t balance = 0;
  /// For a transfer: its number among all calls with its peer. A send and a receive that advance
  /// together share a range of two numbers. It is 0 to 0 if transfers are not ordered.
  std::uint64_t first = 0;
  std::uint64_t last = 0;

  /// The call that came before, for messages. `file` is null if there was none.
  struct Previous {
    Operation operation{};
    int line = 0;
    const char* file = nullptr;
  } previous;

  [[nodiscard]] bool can_match(const Position& other) const {
    return first <= other.last && other.first <= last;
  }
};

/// Something enqueued that a stream can be made to wait for.
class Launches {
 public:
  virtual void order_stream_after_last(void* stream) = 0;

 protected:
  ~Launches() = default;
};

/// All methods need `mutex`, which is held from counting a call until the backend has enqueued it.
class LaunchOrder {
 public:
  /// One communicator's part.
  class Member {
   public:
    explicit Member(const Topology& topology);

   private:
    friend LaunchOrder;

    const Topology& topology_;
    /// For each rank, a hash of it and this rank. The two give the pair opposite signs.
    std::vector<std::uint64_t> weights_;
    std::uint64_t weight_sum_ = 0;
  };

  /// Counts one call, or the calls of a batch, and gives each its position. A batch's collectives
  /// come before its transfers.
  void count(const Member& member, std::span<const Request* const> calls,
             std::vector<Position>& positions);

  /// Makes `stream` wait for the last launch, unless that is on it.
  void order_after_last(void* stream) const {
    if (last_ != nullptr && last_stream_ != stream) last_->order_stream_after_last(stream);
  }
  void set_last(Launches& launches, void* stream) {
    last_ = &launches;
    last_stream_ = stream;
  }

  /// For a communicator that has ended, with all of its calls.
  void forget(const Member& member, const Launches& launches);

  /// The stream on which all calls go that join one capture, which orders them in the graph.
  void* stream_for_capture(const DeviceRuntime& runtime, std::uint64_t capture);

  std::mutex mutex;

 private:
  struct Counts {
    std::uint64_t collectives = 0;
    std::uint64_t transfers = 0;
    // These two are 0 except while a batch is being counted.
    std::uint64_t batch_sends = 0;
    std::uint64_t batch_receives = 0;
  };

  std::uint64_t count_collective(const Member& member);
  void count_transfers(const Member& member, std::span<const Request* const> calls,
                       std::vector<Position>& positions);
  void end_run();
  Counts& counts_with(int world_rank);

  std::vector<Counts> counts_;  ///< The calls made with each world rank, without the present run.
  // A run of collectives on one communicator is counted in constant time.
  const Member* running_ = nullptr;
  std::uint64_t run_length_ = 0;
  std::uint64_t balance_ = 0;
  Position::Previous previous_;

  Launches* last_ = nullptr;
  void* last_stream_ = nullptr;
  std::vector<DeviceRuntime::Owned> capture_streams_;
};

/// Spreads a number over all 64 bits, so that sums of the results do not cancel by chance.
constexpr std::uint64_t scramble(std::uint64_t value) {
  value = (value + 1) * 0x9E3779B97F4A7C15U;
  value = (value ^ (value >> 29U)) * 0xBF58476D1CE4E5B9U;
  return value ^ (value >> 32U);
}

}  // namespace cohort::detail
