// The backend for one machine: every operation is copies and reductions through shared memory.
#pragma once

#include <vector>

#include "backends/shm/board.hpp"
#include "backends/shm/pipe.hpp"
#include "backends/shm/segment.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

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
  void all_reduce(const Call& call) override { reduce_to(call, everyone); }
  void reduce(const Call& call) override { reduce_to(call, call.root()); }
  void reduce_scatter(const Call& call) override { reduce_blocks(call); }
  void reduce_scatter_v(const Call& call) override { reduce_blocks(call); }
  void broadcast(const Call& call) override;
  void all_gather(const Call& call) override { gather_to(call, everyone); }
  void all_gather_v(const Call& call) override { gather_to(call, everyone); }
  void gather(const Call& call) override { gather_to(call, call.root()); }
  void gather_v(const Call& call) override { gather_to(call, call.root()); }
  void scatter(const Call& call) override { deal_from(call, call.root()); }
  void scatter_v(const Call& call) override { deal_from(call, call.root()); }
  void all_to_all(const Call& call) override { deal_from(call, everyone); }
  void all_to_all_v(const Call& call) override { deal_from(call, everyone); }
  void send(const Call& call) override;
  void recv(const Call& call) override;

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  void abort() noexcept override;
  void finalize() override {}

 private:
  static constexpr int everyone = -1;

  void reduce_to(const Call& call, int root);
  void reduce_whole(const Call& call, bool wants_result);
  void reduce_in_slices(const Call& call, bool wants_result);
  void reduce_in_place(const Call& call, int root);
  void reduce_blocks(const Call& call);
  void gather_to(const Call& call, int root);
  void deal_from(const Call& call, int root);

  bool share_buffers(const Call& call, bool with_output);
  template <class Fill>
  void publish(std::size_t bytes, const Fill& fill);
  void fill_lanes(const Call& call, std::byte* outbox, std::size_t first, std::size_t lane) const;
  void combine(const Call& call, std::span<void* const> outputs, std::size_t bytes) const;
  [[nodiscard]] std::size_t lane_bytes(std::size_t block_bytes) const;
  [[nodiscard]] Pipe pipe(int source, int destination) const;

  Host host_;
  int rank_;
  int size_;
  std::size_t piece_;
  Patience patience_;
  Segment segment_;
  Board board_;
  int segments_ = 0;                   ///< How many `allocate` has made.
  std::weak_ptr<const Segment> pool_;  ///< The segment that small allocations are cut from.
  std::size_t pool_used_ = 0;
  std::vector<const void*> inputs_;  ///< One per rank.
  std::vector<void*> outputs_;
};

}  // namespace cohort::shm
