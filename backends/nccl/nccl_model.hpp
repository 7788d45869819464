// The backend for NVIDIA GPUs.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/nccl/family.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::nccl {

/// Enqueues each operation on the caller's stream. Core submits one call at a time.
class NcclModel final : public DistModel {
 public:
  explicit NcclModel(const Host& host);
  ~NcclModel() override;

  /// The plugin's table. It also looks for a graph capture whenever core asks for no request.
  static cohort_plugin make_table() noexcept;

  /// Looks for a recent NCCL, a driver and a GPU without starting CUDA, so a fork may follow.
  static BackendFacts probe();
  void capabilities(cohort_capabilities& capabilities) const override;
  [[nodiscard]] bool reduces(DataType type, Op op) const override;

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }

  /// Throws. Core runs barriers on the host backend.
  void barrier(const Call& call) override { enqueue(call); }
  void all_reduce(const Call& call) override { enqueue(call); }
  void all_gather(const Call& call) override { enqueue(call); }
  void broadcast(const Call& call) override { enqueue(call); }
  void reduce(const Call& call) override { enqueue(call); }
  void reduce_scatter(const Call& call) override { enqueue(call); }
  void all_gather_v(const Call& call) override { enqueue(call); }
  void reduce_scatter_v(const Call& call) override { enqueue(call); }
  void gather(const Call& call) override { enqueue(call); }
  void gather_v(const Call& call) override { enqueue(call); }
  void scatter(const Call& call) override { enqueue(call); }
  void scatter_v(const Call& call) override { enqueue(call); }
  void all_to_all(const Call& call) override { enqueue(call); }
  void all_to_all_v(const Call& call) override { enqueue(call); }
  void send(const Call& call) override { enqueue(call); }
  void recv(const Call& call) override { enqueue(call); }
  void submit_batch(std::span<const Call> calls) override;

  std::shared_ptr<void> allocate_device(std::size_t bytes) override;
  void skip_group() override;

  void poll() override;
  void* request_for(const Call& call) override;
  bool request_test(void* request) override;
  void request_order(void* request, void* stream) override;
  void request_free(void* request) noexcept override;

  void finalize() override;
  void abort() noexcept override;

 private:
  void connect();
  void join_group(const NcclModel& parent);
  void enqueue(const Call& call) { submit_batch({&call, 1}); }
  void launch(std::span<const Call> calls, std::span<const int> new_peers);
  void count_capture(void* stream) const;

  Host host_;
  std::shared_ptr<void> world_mark_;  ///< Null for a group.
  bool groups_share_ = false;
  bool is_finalized_ = false;
  Membership membership_;

  std::mutex events_mutex_;
  std::vector<cudaEvent_t> spare_events_;
};

}  // namespace cohort::nccl
