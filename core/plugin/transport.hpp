// One instance of a backend, and the host services that it is given: core's side of plugin.h.
#pragma once

#include <memory>
#include <stdexcept>
#include <vector>

#include "call/topology.hpp"
#include "cohort/plugin.h"
#include "health/job.hpp"
#include "plugin/funnel.hpp"

namespace cohort::detail {

/// The ranks' signatures differ.
class Disagreement : public std::exception {};

/// A backend reported an error.
class BackendFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Transport {
 public:
  /// Collective among the members. A group gives its parent, and each member's rank there.
  Transport(Job& job, Backend backend, Topology topology, const Transport* parent = nullptr,
            std::vector<int> parent_ranks = {});
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;

  /// Finalizes the instance unless the job has failed, and destroys it.
  ~Transport();

  /// Collective, and needed before `capabilities`: checks that the instance agrees with the
  /// topology, and settles what all ranks can do. A backend with its own world gets here only once
  /// the control plane is up, and is given the real topology.
  void settle();
  void settle(Topology topology);

  /// Returns when the output is complete. Throws `Disagreement` or `BackendFailure`.
  void submit(const cohort_call& call) const {
    has(COHORT_STREAM_ORDERED) ? submit_staged(call) : submit_as_is(call);
  }

  /// The same without staging, so a stream-ordered backend only enqueues.
  void submit_as_is(const cohort_call& call, void** request = nullptr) const {
    if (funnel_ != nullptr) [[unlikely]]
      return submit_through_funnel(call);
    cohort_text error;
    error.text[0] = '\0';
    const int status = backend_.table.submit(instance_, &call, request, &error);
    if (status != COHORT_PLUGIN_OK) raise(status, error);
  }

  /// Throws `BackendFailure` if a stream-ordered backend has failed in the background.
  void poll() const;

  /// Collective. Zeroed memory, from the backend if it has its own kind.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const;

  [[nodiscard]] bool has(Operation operation) const { return has(static_cast<int>(operation)); }
  [[nodiscard]] bool has(int operation) const {
    return (capabilities_.operations >> static_cast<unsigned>(operation) & 1U) != 0;
  }
  [[nodiscard]] bool reduces(DataType type, Op op) const {
    return (capabilities_.reductions[static_cast<int>(type)] >> static_cast<unsigned>(op) & 1U) !=
           0;
  }
  [[nodiscard]] bool reduces_on_device(DataType type, Op op) const {
    return (device_reductions_[static_cast<int>(type)] >> static_cast<unsigned>(op) & 1U) != 0;
  }
  [[nodiscard]] bool has(cohort_capability_flag flag) const {
    return (capabilities_.flags & flag) != 0;
  }

  static constexpr std::uint64_t no_limit = std::uint64_t{1} << 62U;

  /// With every limit of 0 replaced by `no_limit`.
  [[nodiscard]] const cohort_capabilities& capabilities() const { return capabilities_; }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] Job& job() const { return job_; }
  [[nodiscard]] void* instance() const { return instance_; }
  /// Null unless the backend needs the application's threads. The world and its groups share one.
  [[nodiscard]] const std::shared_ptr<Funnel>& funnel() const { return funnel_; }

  /// Throws what a plugin's status stands for.
  [[noreturn]] void raise(int status, const cohort_text& error) const;

 private:
  void submit_staged(const cohort_call& call) const;
  void submit_through_funnel(const cohort_call& call) const;
  void describe_to_host();
  void offer_services();
  [[nodiscard]] std::string store_key(const char* key) const;
  [[nodiscard]] cohort_capabilities own_capabilities() const;
  [[nodiscard]] cohort_capabilities shared_capabilities(cohort_capabilities own) const;

  Job& job_;
  Backend backend_;
  Topology topology_;
  std::vector<int> parent_ranks_;
  cohort_host host_{};
  void* instance_ = nullptr;
  std::shared_ptr<Funnel> funnel_;
  bool settled_ = false;
  cohort_capabilities capabilities_{};
  std::array<std::uint16_t, 32> device_reductions_{};
  Watchdog::Ticket abort_ticket_;
};

}  // namespace cohort::detail
