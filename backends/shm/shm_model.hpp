// The backend for one node. Every operation consists of copies and reductions in shared memory.
#pragma once

#include <optional>
#include <vector>

#include "backends/shm/channel.hpp"
#include "backends/shm/collectives.hpp"
#include "backends/shm/segment.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

/// It owns the shared memory, hands collectives to `Collectives`, and has a channel to each other
/// rank.
class ShmModel final : public DistModel {
 public:
  explicit ShmModel(const Host& host);
  static BackendFacts probe();

  [[nodiscard]] int get_rank() const override { return rank_; }
  [[nodiscard]] int get_local_rank() const override { return rank_; }
  [[nodiscard]] int get_world_size() const override { return size_; }
  [[nodiscard]] bool reduces(DataType /*type*/, Op /*op*/) const override { return true; }
  void capabilities(cohort_capabilities& capabilities) const override;

  void barrier(const Call& call) override;
  void all_reduce(const Call& call) override { collectives_.reduce_to(call, everyone); }
  void reduce(const Call& call) override { collectives_.reduce_to(call, call.root()); }
  void reduce_scatter(const Call& call) override { collectives_.reduce_scatter(call); }
  void reduce_scatter_v(const Call& call) override { collectives_.reduce_scatter(call); }
  void broadcast(const Call& call) override { collectives_.broadcast(call); }
  void all_gather(const Call& call) override { collectives_.gather_to(call, everyone); }
  void all_gather_v(const Call& call) override { collectives_.gather_to(call, everyone); }
  void gather(const Call& call) override { collectives_.gather_to(call, call.root()); }
  void gather_v(const Call& call) override { collectives_.gather_to(call, call.root()); }
  void scatter(const Call& call) override { collectives_.scatter_from(call, call.root()); }
  void scatter_v(const Call& call) override { collectives_.scatter_from(call, call.root()); }
  void all_to_all(const Call& call) override { collectives_.scatter_from(call, everyone); }
  void all_to_all_v(const Call& call) override { collectives_.scatter_from(call, everyone); }
  void send(const Call& call) override { transfer(call); }
  void recv(const Call& call) override { transfer(call); }
  bool advance_transfer(const Call& call, std::uint64_t& moved) override;
  void await_transfers(const std::function<bool()>& has_advanced) noexcept override;

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  void abort() noexcept override;
  void finalize() override {}

 private:
  static constexpr int everyone = Collectives::everyone;

  void transfer(const Call& call);
  std::size_t move_piece(const Call& call, std::size_t moved);
  [[nodiscard]] EventCount& transfer_event(int rank) const;

  Host host_;
  int rank_;
  int size_;
  WaitState wait_state_;
  Segment segment_;  // Holds the slots, each rank's `transfer_event`, and the channels.
  Slots slots_;
  Lender lender_;
  Collectives collectives_;
  EventCount& own_transfer_event_;
  std::vector<std::optional<Channel>> channels_;  // By peer.
  std::atomic<bool> expects_loan_ = false;        // A receive is under way that would take one.
  int segments_made_ = 0;              ///< Gives each segment of `allocate` a store key of its own.
  std::weak_ptr<const Segment> pool_;  ///< The segment that small allocations are cut from.
  std::size_t pool_used_ = 0;
};

}  // namespace cohort::shm
