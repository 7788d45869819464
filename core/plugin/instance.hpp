// One communicator's instance of a backend: the C++ wrapper of the plugin table in plugin.h, and
// the services that core offers the plugin in return.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "control/client.hpp"
#include "plugin/funnel.hpp"
#include "plugin/loader.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// What the instances of one job share. All of it outlives them.
struct PluginServices {
  const Settings& settings;
  const std::map<std::string, std::string>& backend_settings;
  const Placement& placement;
  Client& control;
};

class BackendInstance final : public Transport {
 public:
  /// Creates the instance, collectively among the members of `topology`. A group gives its parent,
  /// and each member's rank there. Throws `BackendFailure`.
  BackendInstance(const PluginServices& services, Backend backend, Topology topology,
                  const BackendInstance* parent = nullptr, std::vector<int> parent_ranks = {});

  /// Finalizes the instance unless the job has failed, and destroys it.
  ~BackendInstance();

  /// Collective, and needed before `capabilities()`. Checks that the instance agrees with the
  /// topology, and finds out what all members can do.
  void agree_on_capabilities();

  /// In its place, for an instance that will get no call.
  void assume_least_capabilities() {
    capabilities_ = Capabilities::mandatory();
    capabilities_.normalise(true);
  }

  /// For a backend with its own world, which is created before the ranks' nodes are known.
  void replace_topology(Topology topology);

  /// Returns when the output is complete or, on a stream-ordered backend, when the call is
  /// enqueued.
  void submit(const cohort_call& call) const override {
    if (funnel_ != nullptr) [[unlikely]]
      return submit_through_funnel(call);
    invoke(backend_.table.submit, &call, nullptr);
  }

  // For a backend that polls transfers. These two bypass the funnel.

  /// Returns whether the call has ended. Throws `BackendFailure`.
  [[nodiscard]] bool advance_transfer(const cohort_call& call, std::uint64_t& moved) const {
    cohort_text error;
    error.text[0] = '\0';
    const int status = backend_.table.advance_transfer(handle_, &call, &moved, &error);
    if (status != COHORT_PLUGIN_OK && status != COHORT_PLUGIN_PENDING) raise(status, error);
    return status == COHORT_PLUGIN_OK;
  }
  /// Calls `has_advanced()`, which must not throw, until it is true.
  template <class Poll>
  void await_transfers(const Poll& has_advanced) const {
    bool is_done = false;
    auto poll = [&] { return is_done = is_done || has_advanced(); };
    const auto call = [](void* context) {
      return (*static_cast<decltype(poll)*>(context))() ? 1 : 0;
    };
    do {
      backend_.table.await_transfers(handle_, call, &poll);
    } while (!poll());
  }

  // For a stream-ordered backend. `request` is the plugin's handle for an enqueued call.

  [[nodiscard]] void* enqueue(const cohort_call& call) const;
  void submit_batch(std::span<const cohort_call* const> calls, void** request) const {
    invoke(backend_.table.submit_batch, calls.data(), calls.size(), request);
  }
  [[nodiscard]] bool has_finished(void* request) const;
  /// Makes the stream wait for the request. Throws `Error`.
  void order_stream(void* request, void* stream) const;
  void free_request(void* request) const { backend_.table.request_free(handle_, request); }
  /// Throws `BackendFailure` if the backend has failed in the background.
  void check_background_errors() const;

  [[nodiscard]] bool can_abort() const { return backend_.table.abort != nullptr; }
  /// For a backend that has not stopped within abort_timeout: prints why, and ends the process.
  [[noreturn]] void give_up_on_abort() const;

  /// For a rank that is in none of the groups that are being made from this instance.
  void skip_group() const {
    if (!lets_members_make_groups()) invoke(backend_.table.skip_group);
  }
  /// Whether it can be a group's parent without the other ranks calling `skip_group`.
  [[nodiscard]] bool lets_members_make_groups() const {
    return backend_.table.skip_group == nullptr;
  }

  /// Collective. Returns the backend's own kind of device memory, if it has one.
  [[nodiscard]] std::optional<std::shared_ptr<void>> allocate_device(std::size_t bytes) const;

  /// Collective. Returns zeroed host memory, from the backend if it has its own kind.
  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const;

  /// As the plugin itself counts them.
  [[nodiscard]] int reported_rank() const { return backend_.table.get_rank(handle_); }
  [[nodiscard]] int reported_size() const { return backend_.table.get_world_size(handle_); }

  [[nodiscard]] const Backend& backend() const { return backend_; }
  [[nodiscard]] const std::vector<int>& parent_ranks() const { return parent_ranks_; }
  [[nodiscard]] const PluginServices& services() const { return services_; }
  [[nodiscard]] FailureLatch& failure() const { return services_.control.failure(); }
  /// Null unless the backend needs the application's threads. The world and its groups share one.
  [[nodiscard]] const std::shared_ptr<Funnel>& funnel() const { return funnel_; }

 private:
  // Calls an entry of the table on this instance, and throws if that fails.
  template <class Entry, class... Args>
  void invoke(Entry entry, Args... args) const {
    cohort_text error;
    error.text[0] = '\0';
    const int status = entry(handle_, args..., &error);
    if (status != COHORT_PLUGIN_OK) raise(status, error);
  }
  [[noreturn]] void raise(int status, const cohort_text& error) const;

  void submit_through_funnel(const cohort_call& call) const;
  template <class Entry>
  std::shared_ptr<void> allocate_with(Entry entry, std::size_t bytes) const;
  void describe_ranks_to_plugin();
  void offer_services();
  void require_same_ranks() const;
  [[nodiscard]] std::string store_key(const char* key) const;

  PluginServices services_;
  Backend backend_;
  std::vector<int> parent_ranks_;
  cohort_host plugin_host_{};
  void* handle_ = nullptr;
  std::shared_ptr<Funnel> funnel_;
  bool needs_finalize_ = false;
  bool is_stream_ordered_ = false;  ///< On this rank, whatever the others have.
  Registration abort_on_failure_;
};

}  // namespace cohort::detail
