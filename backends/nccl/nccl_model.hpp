// The backend for NVIDIA GPUs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/nccl/comm.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::nccl {

/// Enqueues each operation on the caller's stream. It uses only functions that NCCL 2.18 has.
class NcclModel final : public DistModel {
 public:
  explicit NcclModel(const Host& host);
  ~NcclModel() override;

  /// Looks for a recent NCCL, a driver and a GPU without starting CUDA, so a fork may follow.
  static BackendFacts probe();
  void capabilities(cohort_capabilities& capabilities) const override;
  [[nodiscard]] bool reduces(DataType type, Op op) const override;

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }

  void barrier(const Call& call) override;
  void all_reduce(const Call& call) override;
  void all_gather(const Call& call) override;
  void broadcast(const Call& call) override;
  void reduce(const Call& call) override;
  void reduce_scatter(const Call& call) override;
  void all_gather_v(const Call& call) override;
  void reduce_scatter_v(const Call& call) override;
  void gather(const Call& call) override { gather_v(call); }
  void gather_v(const Call& call) override;
  void scatter(const Call& call) override { scatter_v(call); }
  void scatter_v(const Call& call) override;
  void all_to_all(const Call& call) override { all_to_all_v(call); }
  void all_to_all_v(const Call& call) override;
  void send(const Call& call) override;
  void recv(const Call& call) override;

  void poll() override;
  void* request_for(const Call& call) override;
  bool request_test(void* request) override;
  void request_order(void* request, void* stream) override;
  void request_free(void* request) noexcept override;

  void finalize() override;
  void abort() noexcept override;

 private:
  template <class Calls>
  void enqueue_reduction(const Call& call, const Calls& calls);
  Comm& channel_between(int source, int destination);
  std::vector<Comm*> all_comms();

  Host host_;
  int device_;
  bool is_world_;
  // The device memory that a barrier reduces, shared by the world and its groups. Freeing it waits
  // for the GPU, so it must outlive the communicators and their kernels.
  std::shared_ptr<void> barrier_byte_;
  // Shared in the same way. Each thread that is destroying a communicator holds a reference, so the
  // world can wait for all of them by watching the use count.
  std::shared_ptr<void> pending_closes_;
  Comm comm_;

  std::mutex mutex_;                              // Guards the members below.
  std::map<std::pair<int, int>, Comm> channels_;  // For send and recv, by source and destination.
  std::vector<cudaEvent_t> spare_events_;
  bool aborted_ = false;
};

}  // namespace cohort::nccl
