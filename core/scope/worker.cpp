#include "scope/worker.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <set>

#include "cohort/worker.hpp"
#include "control/supervisor_link.hpp"
#include "os/process.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"
#include "spawn/external_launcher.hpp"

namespace cohort {
namespace detail {
namespace {

struct Workers {
  std::map<std::string, WorkerBody> bodies;
  std::set<std::string> ambiguous;
  bool hook_called = false;
};

Workers& workers() {
  static Workers instance;
  return instance;
}

template <class Task>
auto fields_of(Task& task) {
  return std::tie(task.backend, task.settings, task.listener, task.stub_listener,
                  task.gathers_results, task.worker, task.arguments, task.folder);
}

// A one-node job meets where its parent has been listening since before the fork.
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

std::string work(const WorkerTask& task, const std::function<std::string(int)>& body,
                 Launch launch) {
  const Settings settings = resolve_settings({.settings = task.settings}, {});
  const int local_rank = launch.local_rank.value();
  open_standard_descriptors();
  if (const Fd stub = inherit(task.stub_listener)) {
    adopt_stub_environment(stub, settings.startup_timeout);
    launch.starts_mpi = true;
  }
  std::unique_ptr<Rendezvous> rendezvous;
  if (settings.nnodes.value_or(1) == 1) {
    rendezvous = std::make_unique<InheritedListener>(
        inherit(task.listener), Endpoint{launch.master_addr.value(), launch.master_port.value()});
  } else {
    launch = apply_settings(std::move(launch), settings);
  }

  const std::shared_ptr<Group> world =
      open_scope(task.backend, settings, launch, std::move(rendezvous));
  std::string result;
  try {
    result = run_in_scope(*world, [&] { return body(local_rank); });
    if (task.gathers_results) result = encode(gather_results(*world, result));
  } catch (...) {
    close_scope(*world);
    throw;
  }
  close_scope(*world);
  world->job().raise_if_unseen();
  return result;
}

}  // namespace

std::string encode_task(const WorkerTask& task) {
  Encoder out;
  std::apply([&](const auto&... field) { out.put(field...); }, fields_of(task));
  return out.take();
}

int run_worker(const WorkerTask& task, const std::function<std::string(int)>& body) noexcept {
  const SupervisorLink link = SupervisorLink::find();
  // A fork inherits the record of its parent's failed writes.
  std::clearerr(stdout);
  std::clearerr(stderr);
  int rank = -1;
  try {
    const Launch launch = detect_launch(current_environment());
    rank = launch.rank;
    link.send_result(work(task, body, launch));
    link.report_lost_output();
    flush_output();
    run_exit_hooks();
    return 0;
  } catch (...) {
    if (link) {
      // A job's first cause has been sent already, and outranks this.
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
  if (!workers().hook_called) {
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
  workers().hook_called = true;
  if (std::getenv(worker_variable) == nullptr) return;
  ::unsetenv(worker_variable);

  const std::string bytes = SupervisorLink::find().receive_task();
  Decoder in(bytes);
  WorkerTask task;
  std::apply([&]<class... T>(T&... field) { ((field = in.get<T>()), ...); }, fields_of(task));
  if (!task.folder.empty()) std::ignore = ::chdir(task.folder.c_str());
  std::exit(run_worker(task, [&](int local_rank) {
    const auto body = workers().bodies.find(task.worker);
    if (body != workers().bodies.end()) return body->second(local_rank, task.arguments);
    throw Error(
        fmt::format("the worker {} does not exist when main starts; define it at namespace scope",
                    quote(task.worker)));
  }));
}

}  // namespace cohort
