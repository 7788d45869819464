// The backend for OpenCL devices. It is written on cohort's public headers alone, as a vendor's is.
#pragma once

#include <memory>
#include <span>

#include "backends/opencl/progress_thread.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::opencl {

/// Each call only enqueues on the caller's command queue. A thread moves the data when the queue
/// gets there. Groups share the world's thread and connections.
class OpenclModel final : public DistModel {
 public:
  explicit OpenclModel(const Host& host);
  ~OpenclModel() override;

  /// Loads no OpenCL driver, so a fork may follow.
  static BackendFacts probe();
  void capabilities(cohort_capabilities& capabilities) const override;
  [[nodiscard]] bool reduces(DataType /*type*/, Op /*op*/) const override { return true; }

  [[nodiscard]] int get_rank() const override { return members_.host.rank(); }
  [[nodiscard]] int get_local_rank() const override { return members_.host.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return members_.host.world_size(); }

  void submit_batch(std::span<const Call> calls) override;
  void barrier(const Call& call) override;

  // Each of these is a batch of one call. Overriding it tells core that the operation is native.
  void all_reduce(const Call& call) override { submit_batch({&call, 1}); }
  void all_gather(const Call& call) override { submit_batch({&call, 1}); }
  void broadcast(const Call& call) override { submit_batch({&call, 1}); }
  void reduce(const Call& call) override { submit_batch({&call, 1}); }
  void gather(const Call& call) override { submit_batch({&call, 1}); }
  void scatter(const Call& call) override { submit_batch({&call, 1}); }
  void reduce_scatter(const Call& call) override { submit_batch({&call, 1}); }
  void all_to_all(const Call& call) override { submit_batch({&call, 1}); }
  void all_gather_v(const Call& call) override { submit_batch({&call, 1}); }
  void gather_v(const Call& call) override { submit_batch({&call, 1}); }
  void scatter_v(const Call& call) override { submit_batch({&call, 1}); }
  void reduce_scatter_v(const Call& call) override { submit_batch({&call, 1}); }
  void all_to_all_v(const Call& call) override { submit_batch({&call, 1}); }
  void send(const Call& call) override { submit_batch({&call, 1}); }
  void recv(const Call& call) override { submit_batch({&call, 1}); }

  std::shared_ptr<void> allocate_device(std::size_t bytes) override;

  void poll() override { progress_->throw_if_failed(); }
  void* request_for(const Call& call) override;
  bool request_test(void* request) override;
  void request_order(void* request, void* stream) override;
  void request_free(void* request) noexcept override;

  void finalize() override;
  void abort() noexcept override;

 private:
  OpenclModel(const Host& host, const OpenclModel* parent);

  int device_;
  DeviceContext& context_;
  Members members_;
  std::shared_ptr<ProgressThread> progress_;
  // Core submits one call at a time, and asks for its request before it submits the next.
  std::shared_ptr<EnqueuedBatch> latest_;
};

}  // namespace cohort::opencl
