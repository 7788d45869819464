#include "scope/scope.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "group/access.hpp"
#include "group/compound_calls.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"
#include "scope/join.hpp"

namespace cohort::detail {
namespace {

struct Process {
  std::mutex mutex;
  std::shared_ptr<Group> world;
  // Outlasts its scope, so that a thread that is late gets an error rather than a dangling handle.
  std::optional<Communicator> handle;
  std::terminate_handler previous_terminate = nullptr;
};

// Never destroyed: the exit handler needs it.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

std::atomic<const Communicator*> current_handle = nullptr;
std::atomic<Group*> open_world = nullptr;
// A job has failed with no call telling the application, so the process must not end with status 0.
std::atomic<bool> has_untold_failure = false;

void print_untold_failure(Job& job) {
  try {
    job.failure.raise_if_untold();
  } catch (const Error&) {
    print_line(text_of(std::current_exception()));
    has_untold_failure = true;
  }
}

// The process is ending and its calls cannot be unwound, so the scope is not closed.
void fail_and_disconnect(Group& world, const Failure& failure) {
  world.job().watchdog.report(failure);
  world.job().disconnect();
}

void at_exit(int code, void* /*unused*/) {
  const int status = code & 0xFF;
  if (Group* world = open_world) {
    Job& job = world->job();
    flush_output();
    if (status != 0 || job.watchdog.has_call_in_progress()) {
      const FailureLatch::CaughtInternally caught;
      fail_and_disconnect(*world, {Failure::Kind::peer, job.placement.rank,
                                   fmt::format("rank {} exited with status {} inside its scope",
                                               job.placement.rank, code)});
      // A backend's `at_exit` may wait for the ranks that this has just failed.
      forget_exit_hooks();
    } else {
      close_scope(*world);
    }
    if (status == 0) print_untold_failure(job);
  }
  if (status != 0) return;
  // glibc goes on with the remaining handlers and destructors, so the application loses no output.
  if (has_untold_failure) std::exit(1);
  SupervisorLink::find().report_lost_output();
  run_exit_hooks();
}

// This handler is not told the exit status, so even one that is not 0 becomes 1.
void at_quick_exit() {
  if (const Group* world = open_world) print_untold_failure(world->job());
  if (has_untold_failure) ::_exit(1);
}

[[noreturn]] void on_terminate() {
  Group* world = open_world;
  if (world != nullptr && std::current_exception() != nullptr) {
    fail_and_disconnect(*world,
                        blame_exception(world->job().placement.rank, std::current_exception()));
  }
  process().previous_terminate();
  std::abort();
}

// A child that the application forks is no rank. It has none of the scope's threads, so it must not
// use or close the scope either.
void after_fork_in_child() {
  SupervisorLink::close_in_child();
  forget_exit_hooks();
  has_untold_failure = false;
  Group* world = open_world.exchange(nullptr);
  if (world == nullptr) return;
  current_handle = nullptr;
  world->abandon_in_child();
}

void install_process_hooks() {
  static std::once_flag once;
  std::call_once(once, [] {
    ::on_exit(at_exit, nullptr);
    std::at_quick_exit(at_quick_exit);
    ::pthread_atfork(nullptr, nullptr, after_fork_in_child);
  });
}

// Handlers run in reverse, and a backend's `at_exit` must come before any that its library added as
// it started. MPICH 5 takes leave of its launcher in one, but only if MPI_Finalize has been called.
void precede_backends_exit_handlers() {
  static std::once_flag once;
  if (has_exit_hooks()) std::call_once(once, [] { ::on_exit(at_exit, nullptr); });
}

// Using the world of one is a mistake if this process has, or should have, a real one.
void check_use_outside_scope() {
  const Launch launch = detect_launch(current_environment());
  if (launch.world_size == 1) return;
  if (is_scope_open()) {
    throw Error(
        "this communicator is the world of one that a process has outside any scope; call world(), "
        "and make whatever uses it, inside the function that Parallel::run calls");
  }
  throw Error(
      fmt::format("an operation was called outside any scope, but this process is rank {} of "
                  "{} ({}); open a cohort::Parallel or call cohort::initialize first",
                  launch.rank, launch.world_size, launch.reason));
}

// The world of one that a process has outside any scope. It has no control plane.
std::shared_ptr<Group> make_lone_world() {
  const auto job = std::make_shared<Job>(Settings{});
  job->check_use_outside_scope = check_use_outside_scope;
  job->backend = load_backend("serial", job->settings);
  auto instance = std::make_unique<BackendInstance>(job->plugin_services(), job->backend,
                                                    Topology::world(job->placement));
  instance->agree_on_capabilities();
  return std::make_shared<Group>(job, std::move(instance));
}

// Whether this is how the job's failure is thrown on a rank that the server has blamed.
bool blames_own_rank(const std::exception_ptr& exception, int rank) try {
  std::rethrow_exception(exception);
} catch (const PeerError& error) {
  return error.rank() == rank;
} catch (...) {
  return false;
}

}  // namespace

bool is_scope_open() noexcept { return open_world != nullptr; }

const Communicator& current_communicator() {
  if (const Communicator* handle = current_handle.load(std::memory_order_acquire)) return *handle;
  static const auto* const lone = new Communicator(Access::handle(make_lone_world()));
  return *lone;
}

void refuse_nested_scope() {
  if (open_world == nullptr) return;
  throw Error(
      "scopes cannot be nested: this process is already a rank of an open job. End that "
      "Parallel or call finalize first, or use new_group");
}

std::shared_ptr<Group> open_scope(const std::string& backend, const Settings& settings,
                                  const Launch& launch, std::unique_ptr<Rendezvous> rendezvous) {
  Process& state = process();
  const std::lock_guard lock(state.mutex);
  refuse_nested_scope();
  install_process_hooks();
  reserve_descriptors(0);
  try {
    state.world = join_job(backend, settings, launch, std::move(rendezvous));
  } catch (...) {
    precede_backends_exit_handlers();
    throw;
  }
  precede_backends_exit_handlers();
  if (state.world->job().device.load() != Device{}) {
    // Handlers run in reverse, and the scope must close before the one that the device's runtime
    // has just added.
    static std::once_flag once;
    std::call_once(once, [] { ::on_exit(at_exit, nullptr); });
  }
  state.handle = Access::handle(state.world);
  state.previous_terminate = std::set_terminate(on_terminate);
  open_world = state.world.get();
  current_handle = &*state.handle;
  return state.world;
}

void close_scope(Group& world) noexcept {
  Process& state = process();
  if (open_world != &world) return;
  world.close();
  const std::lock_guard lock(state.mutex);
  current_handle = nullptr;
  open_world = nullptr;
  state.world = nullptr;
  if (std::get_terminate() == on_terminate) std::set_terminate(state.previous_terminate);
}

std::shared_ptr<Group> current_world() {
  Group* world = open_world;
  return world != nullptr ? world->shared_from_this() : nullptr;
}

std::string run_in_scope(Group& world, const std::function<std::string()>& body) {
  try {
    return body();
  } catch (...) {
    const Failure cause = blame_exception(world.job().placement.rank, std::current_exception());
    if (!world.is_closed()) world.job().watchdog.report(cause);
    // The server blamed this rank for an exception whose text it could not know. If that exception
    // is the one that arrives here, the supervisor gets it as the better cause.
    if (world.job().watchdog.was_blamed_while_unwinding() &&
        !blames_own_rank(std::current_exception(), cause.rank)) {
      const SupervisorLink link = SupervisorLink::find();
      link.clear_cause();
      link.send_cause(cause);
    }
    throw;
  }
}

std::vector<std::string> gather_results(Group& world, const std::string& result) {
  if (world.is_closed()) throw_scope_ended();
  return all_gather_bytes(world, result, {}, Purpose::results,
                          {.file = "cohort::Parallel::run", .line = 0});
}

Failure blame_exception(int rank, const std::exception_ptr& exception) {
  constexpr std::size_t longest = 256 << 10;
  return {
      Failure::Kind::peer, rank,
      fmt::format("rank {} threw an exception: {}", rank, text_of(exception).substr(0, longest))};
}

void close_scope_quietly(Group& world, bool unwinding) noexcept {
  if (open_world != &world) return;
  Job& job = world.job();
  if (unwinding) {
    job.watchdog.report(
        {Failure::Kind::peer, job.placement.rank,
         fmt::format("rank {} left its scope with an exception", job.placement.rank)});
  }
  close_scope(world);
  print_untold_failure(job);
}

}  // namespace cohort::detail
