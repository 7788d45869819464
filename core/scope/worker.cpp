#include "scope/worker.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "cohort/worker.hpp"
#include "control/supervisor_link.hpp"
#include "os/printing.hpp"
#include "os/records.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"
#include "spawn/mpi_launcher.hpp"

namespace cohort {
namespace detail {
namespace {

// The `Worker` objects that the program defines, by name.
struct WorkerRegistry {
  std::map<std::string, WorkerBody> bodies;
  std::set<std::string> ambiguous;
  bool main_calls_run_if_worker = false;
};

WorkerRegistry& workers() {
  static WorkerRegistry instance;
  return instance;
}

// The ranks of a one-node job connect to a socket that their parent opened before it started them.
class InheritedListener final : public Rendezvous {
 public:
  InheritedListener(Fd listener, Endpoint endpoint)
      : listener_(std::move(listener)), endpoint_(std::move(endpoint)) {}

  Fd listen(Deadline /*deadline*/) override { return std::move(listener_); }
  Endpoint locate(Deadline /*deadline*/) override { return endpoint_; }
  [[nodiscard]] bool listens_from_the_start() const override { return true; }
  [[nodiscard]] std::string describe() const override { return "at " + endpoint_.text(); }

 private:
  Fd listener_;
  Endpoint endpoint_;
};

Fd inherit(int fd) {
  if (fd >= 0) ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return Fd(fd);
}

// An error from start-up may already know that another rank is at fault.
Failure explain_current_exception(int rank) {
  try {
    throw;
  } catch (const Error& error) {
    if (error.rank() >= 0)
      return {Failure::Kind::other, error.rank(), text_of(std::current_exception())};
    return blame_exception(rank, std::current_exception());
  } catch (...) {
    return blame_exception(rank, std::current_exception());
  }
}

std::string join_run_and_leave(const WorkerTask& task, WorkerSockets sockets,
                               const std::function<std::string(int)>& body, Launch launch) {
  const Settings settings = resolve_settings({.settings = task.settings}, {});
  const int local_rank = launch.local_rank.value();
  open_standard_descriptors();
  if (const Fd stub = inherit(sockets.stub)) {
    adopt_stub_environment(stub, settings.startup_timeout);
    launch.starts_mpi = true;
  }
  std::unique_ptr<Rendezvous> rendezvous;
  if (settings.nnodes.value_or(1) > 1) {
    launch = apply_settings(std::move(launch), settings);
  } else if (!settings.min_ranks) {
    rendezvous = std::make_unique<InheritedListener>(
        inherit(sockets.server), Endpoint{launch.master_addr.value(), launch.master_port.value()});
  }

  const std::shared_ptr<Scope> scope =
      Scope::open(task.backend, settings, launch, std::move(rendezvous));
  std::string result;
  try {
    result = scope->run([&] { return body(local_rank); });
    if (task.gathers_results) result = encode(scope->gather_results(result));
  } catch (...) {
    scope->close();
    throw;
  }
  scope->close();
  scope->raise_if_untold();
  return result;
}

}  // namespace

int run_worker(const WorkerTask& task, WorkerSockets sockets,
               const std::function<std::string(int)>& body) noexcept {
  const SupervisorLink link = SupervisorLink::find();
  // A fork inherits the error flags of its parent's streams, which are not this worker's fault.
  std::clearerr(stdout);
  std::clearerr(stderr);
  int rank = -1;
  try {
    const Launch launch = detect_launch(current_environment());
    rank = launch.rank;
    link.send_result(join_run_and_leave(task, sockets, body, launch));
    link.report_lost_output();
    flush_output();
    run_exit_hooks();
    return 0;
  } catch (const LeftJob&) {
    flush_output();
    return 0;
  } catch (...) {
    if (link) {
      // If the job had failed before this exception, the supervisor keeps that earlier cause.
      link.send_cause(explain_current_exception(rank));
    } else {
      print_line(fmt::format("a child process of rank {} ended with an exception: {}", rank,
                             text_of(std::current_exception())));
    }
    flush_output();
    return 1;
  }
}

void register_worker(const std::string& name, WorkerBody body) {
  if (!workers().bodies.emplace(name, std::move(body)).second) workers().ambiguous.insert(name);
}

void check_worker_can_start(const std::string& name) {
  if (!workers().main_calls_run_if_worker) {
    throw Error(
        fmt::format("the worker {} would replay main; call cohort::run_if_worker() first in main",
                    quote(name)));
  }
  if (workers().ambiguous.contains(name)) {
    throw Error(
        fmt::format("several workers are named {}; give each its own name, and define it in "
                    "one source file",
                    quote(name)));
  }
}

}  // namespace detail

void run_if_worker() {
  using namespace detail;
  workers().main_calls_run_if_worker = true;
  const auto received = receive_worker_task();
  if (!received) return;
  const WorkerTask task = decode_record<WorkerTask>(received->first).value();
  std::exit(run_worker(task, received->second, [&](int local_rank) {
    const auto body = workers().bodies.find(task.worker_name);
    if (body != workers().bodies.end()) return body->second(local_rank, task.arguments);
    throw Error(
        fmt::format("the worker {} does not exist when main starts; define it at namespace scope",
                    quote(task.worker_name)));
  }));
}

}  // namespace cohort
