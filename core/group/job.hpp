// What all of one rank's communicators share for the length of a scope. It only gathers the parts;
// the layers below are handed the ones that they need.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "call/request.hpp"
#include "control/server.hpp"
#include "device/launch_order.hpp"
#include "health/departure.hpp"
#include "health/watchdog.hpp"
#include "plugin/instance.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {

class Group;

class Job {
 public:
  explicit Job(Settings chosen) : settings(std::move(chosen)) {}
  ~Job() { disconnect(); }

  // These are set while the rank joins, and constant from then on.

  const Settings settings;
  Placement placement;
  Backend backend;
  std::map<std::string, std::string> backend_settings;
  std::unique_ptr<Tracer> tracer;  ///< Null unless a trace or a summary is wanted.
  /// Only for the world of one that a process has outside any scope: throws if using it would be a
  /// mistake. `make_lone_world` in scope/scope.cpp sets it.
  void (*check_use_outside_scope)() = nullptr;

  FailureLatch failure;
  std::unique_ptr<Server> server;  ///< Null except on the rank that hosts the control plane.
  Client control{failure};
  Watchdog watchdog{control, settings};
  Departure departure{control, watchdog, settings};

  /// What `device()` reports.
  std::atomic<Device> device{};
  LaunchOrder launch_order;

  /// The backend's own kind of device, or null for CUDA.
  [[nodiscard]] const cohort_accelerator* accelerator() const { return backend.facts.accelerator; }
  /// Makes this rank's device current, and has `device` report it.
  DeviceRuntime select_device();

  /// Throws if no call may be made, because the job has failed or there is no real one.
  void check() const {
    require_real_world();
    failure.check();
  }

  /// Throws outside a scope if a launcher announces several ranks, which would all act as rank 0.
  void require_real_world() const {
    if (check_use_outside_scope != nullptr) [[unlikely]]
      check_use_outside_scope();
  }

  [[nodiscard]] Seconds timeout_of(const Request& request) const {
    return request.options.timeout.value_or(settings.timeout);
  }

  /// While the exception of a call is being handled: makes it the job's failure, and throws the
  /// first cause. The call must still be in progress on the recorder.
  [[noreturn]] void fail_in_call(const Request& request, Recorder& recorder);

  [[nodiscard]] PluginServices plugin_services() {
    return {settings, backend_settings, placement, control};
  }

  /// The job knows its groups other than the world, without keeping them alive.
  void add_subgroup(const std::shared_ptr<Group>& group);
  [[nodiscard]] std::vector<std::shared_ptr<Group>> subgroups();

  /// Closes the world at the server, waits for the other ranks to do so, and writes the trace.
  void leave(Close close) noexcept;

  /// Ends the client's thread and connection, and the server if it runs here.
  void disconnect();

  /// In a forked child: closes the copies of the sockets, which would hide this process's death.
  /// Returns the subgroups without taking a lock, which another thread may have held at the fork.
  const std::vector<std::weak_ptr<Group>>& abandon_in_child() noexcept;

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Group>> subgroups_;
};

}  // namespace cohort::detail
