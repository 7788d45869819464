// The backend on MPI 3.1, for Open MPI, MPICH, Intel MPI and the standard ABI of MPI 5.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "backends/mpi/mpiexec.hpp"
#include "backends/mpi/requests.hpp"
#include "backends/mpi/runtime.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::mpi {

/// Collectives are MPI's blocking ones, which are the fastest but cannot be aborted. Core starts
/// one only after the ranks have compared their calls through `exchange`, which polls and can be
/// aborted. So a rank that never arrives causes an exception, and the process has to be ended only
/// if a rank fails in the middle of a collective.
///
/// Below MPI_THREAD_MULTIPLE, one thread has to advance all calls at once. Every operation then
/// consists of nonblocking MPI calls, which core polls; see cohort/detail/thread_flags.hpp.
class MpiModel : public DistModel {
 public:
  explicit MpiModel(const Host& host);
  ~MpiModel() override;

  /// The plugin's table for this class or a subclass.
  template <class Model>
  static cohort_plugin make_table(const char* name) noexcept;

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
  bool advance_transfer(const Call& call, std::uint64_t& moved) override;
  void await_transfers(const std::function<bool()>& has_advanced) noexcept override;

  void abort() noexcept override;
  void finalize() override {}

  bool request_test(void* request) override { return test(*static_cast<Requests*>(request)); }
  void request_free(void* request) noexcept override { delete static_cast<Requests*>(request); }

 private:
  enum Tag { exchange_tag, message_tag, group_tag };

  // Counts and displacements as MPI takes them.
  struct Layout {
    std::vector<int> counts;
    std::vector<int> offsets;
  };

  // If calls are polled, MPI allows one thread at a time, so this takes a lock that all instances
  // share. Otherwise it locks nothing.
  [[nodiscard]] std::unique_lock<std::mutex> lock_if_polled() const;
  void submit(const cohort_call& call, void** request);
  bool test(Requests& requests);
  void wait_for(Requests& requests);
  template <class Done, class AreSmall>
  void poll_until(const Done& done, const AreSmall& are_small);

  // Calls the blocking form of a collective, or starts the nonblocking one if calls are polled. It
  // appends the communicator to `arguments`.
  template <class Blocking, class Nonblocking, class... Arguments>
  void collective(const char* name, Blocking blocking, Nonblocking nonblocking,
                  Arguments... arguments);
  void transfer(const Call& call, Tag tag);
  ConstBuffer unaliased_root_input(ConstBuffer in, const void* out);
  void reduce_to(ConstBuffer in, void* out, Op op, int root);
  // Fills `in_` and `out_` for an operation that has one block for each rank.
  void compute_layouts(const Call& call);
  [[nodiscard]] const void* input_or_in_place(const Call& call) const;
  [[nodiscard]] void* output_or_in_place(const Call& call) const;

  Host host_;
  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  int size_ = 0;
  bool is_polled_ = false;  // Some rank's MPI is below MPI_THREAD_MULTIPLE.
  // While `submit` starts a polled call: where its requests go.
  Requests* starting_requests_ = nullptr;
  Layout in_;
  Layout out_;
  std::vector<std::byte> scratch_;
  // The transfers of `advance_transfer`: each peer's send, and then its recv.
  std::vector<std::unique_ptr<Requests>> advancing_;
  std::atomic<int> large_advancing_ = 0;  // How many of them are pending, and not small.
  std::atomic<bool> aborted_ = false;
};

// This replaces the `submit` of `make_plugin`, which does not tell the model whether core wants a
// request to poll or expects the call to block.
template <class Model>
cohort_plugin MpiModel::make_table(const char* name) noexcept {
  cohort_plugin table = make_plugin<Model>(name);
  detail::add_requests(table);
  table.submit = [](void* instance, const cohort_call* call, void** request, cohort_text* error) {
    auto& model = static_cast<MpiModel&>(detail::model_of(instance));
    return detail::guarded(error, [&] { model.submit(*call, request); });
  };
  return table;
}

}  // namespace cohort::mpi
