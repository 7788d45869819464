// The backend on MPI 3.1, for Open MPI and MPICH.
#pragma once

#include <atomic>
#include <vector>

#include "backends/mpi/runtime.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::mpi {

/// Collectives are MPI's blocking ones, which are the fastest but cannot be aborted. They run only
/// after core's first round, which is polled; so a rank that never arrives is an exception, and
/// only one that fails in mid-transfer ends the process.
class MpiModel : public DistModel {
 public:
  explicit MpiModel(const Host& host);
  ~MpiModel() override;

  static BackendFacts probe();
  static std::vector<std::string> launch_command(int nproc) { return mpi::launch_command(nproc); }
  static void at_exit() noexcept { stop(); }
  static std::vector<int> missing_at_exit() { return mpi::missing_at_exit(); }

  [[nodiscard]] int get_rank() const override { return rank_; }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return size_; }
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override { return op != Op::avg; }
  void capabilities(cohort_capabilities& capabilities) const override;

  void barrier(const Call& call) override;
  void all_reduce(const Call& call) override;
  void reduce(const Call& call) override;
  void reduce_scatter(const Call& call) override;
  void reduce_scatter_v(const Call& call) override { reduce_scatter(call); }
  void broadcast(const Call& call) override;
  void all_gather(const Call& call) override;
  void all_gather_v(const Call& call) override { all_gather(call); }
  void gather(const Call& call) override;
  void gather_v(const Call& call) override;
  void scatter(const Call& call) override;
  void scatter_v(const Call& call) override;
  void all_to_all(const Call& call) override;
  void all_to_all_v(const Call& call) override;
  void send(const Call& call) override { transfer(call, message_tag); }
  void recv(const Call& call) override { transfer(call, message_tag); }
  void exchange(const Call& call) override { transfer(call, exchange_tag); }

  void abort() noexcept override;
  void finalize() override {}

 private:
  enum Tag { exchange_tag, message_tag, group_tag };

  // Counts and displacements as MPI takes them.
  struct Layout {
    std::vector<int> counts;
    std::vector<int> offsets;
  };

  void transfer(const Call& call, Tag tag);
  void reduce_to(ConstBuffer in, void* out, Op op, int root);
  void lay_out(const Call& call);
  [[nodiscard]] const void* input_or_in_place(const Call& call) const;
  [[nodiscard]] void* output_or_in_place(const Call& call) const;

  Host host_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  Layout in_;
  Layout out_;
  std::vector<std::byte> block_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace cohort::mpi
