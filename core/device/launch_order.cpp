#include "device/launch_order.hpp"

#include <algorithm>
#include <utility>

namespace cohort::detail {

LaunchOrder::Member::Member(const Topology& topology) : topology_(topology) {
  const std::uint64_t own = topology.members[topology.rank];
  for (const std::uint64_t other : topology.members) {
    const std::uint64_t hash = scramble(std::min(own, other) << 32U | std::max(own, other)) | 1U;
    const std::uint64_t weight = own < other ? hash : 0 - hash;
    weight_sum_ += weights_.emplace_back(own == other ? 0 : weight);
  }
}

LaunchOrder::Counts& LaunchOrder::counts_with(int world_rank) {
  if (std::cmp_greater_equal(world_rank, counts_.size())) counts_.resize(world_rank + 1);
  return counts_[world_rank];
}

void LaunchOrder::end_run() {
  if (running_ == nullptr) return;
  for (const int member : running_->topology_.members) counts_[member].collectives += run_length_;
  running_ = nullptr;
}

std::uint64_t LaunchOrder::count_collective(const Member& member) {
  if (running_ != &member) {
    end_run();
    run_length_ = balance_ = 0;
    for (int rank = 0; rank < member.topology_.size(); ++rank)
      balance_ += member.weights_[rank] * counts_with(member.topology_.members[rank]).collectives;
    running_ = &member;
  }
  ++run_length_;
  return balance_ += member.weight_sum_;
}

// The nth send to a peer and the nth receive from it form a pair, which has no inner order.
void LaunchOrder::count_transfers(const Member& member, std::span<const Request* const> calls,
                                  std::vector<Position>& positions) {
  const auto for_each_transfer = [&](const auto& fn) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (calls[i]->traits().is_collective) continue;
      end_run();
      Counts& made = counts_with(member.topology_.members[calls[i]->peer()]);
      const bool sends = calls[i]->operation == Operation::send;
      fn(positions[i], made, sends ? made.batch_sends : made.batch_receives,
         sends ? made.batch_receives : made.batch_sends);
    }
  };
  // Until the second step, `first` holds the number of the call's pair, from 0.
  for_each_transfer([](Position& at, Counts& /*made*/, std::uint64_t& alike,
                       std::uint64_t /*opposite*/) { at.first = alike++; });
  for_each_transfer(
      [](Position& at, Counts& made, std::uint64_t /*alike*/, std::uint64_t opposite) {
        const std::uint64_t pair = at.first;
        at.first = made.collectives + made.transfers + pair + std::min(pair, opposite) + 1;
        at.last = at.first + (pair < opposite ? 1 : 0);
      });
  for_each_transfer([](Position& /*at*/, Counts& made, std::uint64_t& alike,
                       std::uint64_t /*opposite*/) { made.transfers += std::exchange(alike, 0); });
}

void LaunchOrder::count(const Member& member, std::span<const Request* const> calls,
                        std::vector<Position>& positions) {
  if (calls.size() == 1 && calls.front()->traits().is_collective) {
    positions.resize(1);
    positions.front() = {.balance = count_collective(member), .previous = previous_};
  } else {
    positions.assign(calls.size(), {.previous = previous_});
    for (std::size_t i = 0; i < calls.size(); ++i) {
      if (calls[i]->traits().is_collective) positions[i].balance = count_collective(member);
    }
    count_transfers(member, calls, positions);
  }
  const Request& latest = *calls.back();
  previous_ = {latest.operation, latest.options.line, latest.options.file};
}

void LaunchOrder::forget(const Member& member, const Launches& launches) {
  if (running_ == &member) end_run();
  if (last_ == &launches) last_ = nullptr;
}

void* LaunchOrder::stream_for_capture(const DeviceRuntime& runtime, std::uint64_t capture) {
  void* unused = nullptr;
  for (const DeviceRuntime::Owned& stream : capture_streams_) {
    const std::uint64_t its_capture = runtime.describe(stream.get()).capture;
    if (its_capture == capture) return stream.get();
    if (its_capture == 0) unused = stream.get();
  }
  return unused != nullptr ? unused : capture_streams_.emplace_back(runtime.new_stream()).get();
}

}  // namespace cohort::detail
