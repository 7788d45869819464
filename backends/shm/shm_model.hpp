// The backend for one node. Every operation consists of copies and reductions in shared memory.
#pragma once

#include <vector>

#include "backends/shm/ring_buffer.hpp"
#include "backends/shm/segment.hpp"
#include "backends/shm/slots.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

/// Collectives go through `Slots`, and sends and receives through one `RingBuffer` for each ordered
/// pair of ranks. Buffers from `allocate` are shared already, so other ranks access them directly.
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
  void scatter(const Call& call) override { scatter_from(call, call.root()); }
  void scatter_v(const Call& call) override { scatter_from(call, call.root()); }
  void all_to_all(const Call& call) override { scatter_from(call, everyone); }
  void all_to_all_v(const Call& call) override { scatter_from(call, everyone); }
  void send(const Call& call) override;
  void recv(const Call& call) override;

  std::shared_ptr<void> allocate(std::size_t bytes) override;
  void abort() noexcept override;
  void finalize() override {}

 private:
  static constexpr int everyone = -1;  // As a root: every rank has the root's role.

  void reduce_to(const Call& call, int root);
  void reduce_whole(const Call& call, bool wants_result);
  void reduce_in_slices(const Call& call, bool wants_result);
  void reduce_shared_buffers(const Call& call, int root);
  void reduce_blocks(const Call& call);
  void gather_to(const Call& call, int root);
  void scatter_from(const Call& call, int root);

  bool locate_shared_buffers(const Call& call, bool with_output);
  template <class Fill>
  void fill_and_step(std::size_t bytes, const Fill& fill);
  void fill_sections(const Call& call, std::byte* outbox, std::size_t first,
                     std::size_t section) const;
  void combine(const Call& call, std::span<void* const> outputs, std::size_t bytes) const;
  [[nodiscard]] std::size_t section_bytes(std::size_t block_bytes) const;
  [[nodiscard]] RingBuffer ring_buffer(int source, int destination) const;

  Host host_;
  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  WaitState wait_state_;
  Segment segment_;  // Holds the slots, and after them the ring buffers.
  Slots slots_;
  int segments_made_ = 0;              ///< Gives each segment of `allocate` a store key of its own.
  std::weak_ptr<const Segment> pool_;  ///< The segment that small allocations are cut from.
  std::size_t pool_used_ = 0;
  std::vector<const void*> inputs_;  ///< Where each rank's data for the current step lies.
  std::vector<void*> outputs_;       ///< Each rank's output, if the buffers are shared.
};

}  // namespace cohort::shm
