#include "scope/scope.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "cohort/parallel.hpp"
#include "cohort/world.hpp"
#include "group/access.hpp"
#include "os/process.hpp"
#include "os/text.hpp"
#include "scope/join.hpp"

namespace cohort {
namespace detail {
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

void print_unseen_failure(const Job& job) {
  try {
    job.raise_if_unseen();
  } catch (const Error&) {
    print_line(text_of(std::current_exception()));
    set_unseen_failure(true);
  }
}

// The process is ending and its calls cannot be unwound, so the job only gets the news.
void abandon(Group& world, const Failure& failure) {
  world.job().report(failure);
  world.job().detach();
}

void at_exit(int code, void* /*unused*/) {
  const int status = code & 0xFF;
  if (Group* world = open_world) {
    Job& job = world->job();
    flush_output();
    if (status != 0 || job.has_call_in_progress()) {
      const Job::Unseen unseen;
      abandon(*world,
              {Failure::Kind::peer, job.rank,
               fmt::format("rank {} exited with status {} inside its scope", job.rank, code)});
      // A backend's `at_exit` may wait for the ranks that this has just failed.
      forget_exit_hooks();
    } else {
      close_scope(*world);
    }
    if (status == 0) print_unseen_failure(job);
  }
  if (status != 0) return;
  // glibc goes on with the remaining handlers and destructors, so the application loses no output.
  if (has_unseen_failure()) std::exit(1);
  SupervisorLink::find().report_lost_output();
  run_exit_hooks();
}

// It cannot tell the status, so even one that is not 0 becomes 1.
void at_quick_exit() {
  if (const Group* world = open_world) print_unseen_failure(world->job());
  if (has_unseen_failure()) ::_exit(1);
}

[[noreturn]] void on_terminate() {
  Group* world = open_world;
  if (world != nullptr && std::current_exception() != nullptr) {
    abandon(*world, blame_exception(world->job().rank, std::current_exception()));
  }
  process().previous_terminate();
  std::abort();
}

// A child that the application forks is no rank. It has none of the scope's threads, so it must not
// use or close the scope either.
void after_fork_in_child() {
  SupervisorLink::close_in_child();
  forget_exit_hooks();
  set_unseen_failure(false);
  Group* world = open_world.exchange(nullptr);
  if (world == nullptr) return;
  current_handle = nullptr;
  world->disown();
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

}  // namespace

const Communicator& current() {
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
    // Handlers run in reverse, and the scope must close before the one that CUDA has just added.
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
    const Failure cause = blame_exception(world.job().rank, std::current_exception());
    if (!world.is_closed()) world.job().report(cause);
    // If the application caught that exception, this one only repeats the cause.
    if (world.job().failed_while_unwinding() &&
        text_of(std::current_exception()) != world.job().control().await_failure().message) {
      const SupervisorLink link = SupervisorLink::find();
      link.send_cause({});
      link.send_cause(cause);
    }
    throw;
  }
}

std::vector<std::string> gather_results(Group& world, const std::string& result) {
  if (world.is_closed()) throw_scope_ended();
  return world.all_gather_bytes(result, {}, Purpose::results,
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
    job.report({Failure::Kind::peer, job.rank,
                fmt::format("rank {} left its scope with an exception", job.rank)});
  }
  close_scope(world);
  print_unseen_failure(job);
}

}  // namespace detail

bool is_initialized() noexcept { return detail::open_world != nullptr; }

}  // namespace cohort
