#include "scope/scope.hpp"

#include <fmt/format.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <tuple>

#include "group/access.hpp"
#include "group/compound_calls.hpp"
#include "os/printing.hpp"
#include "os/text.hpp"
#include "scope/join.hpp"

namespace cohort::detail {
namespace {

struct Process {
  std::mutex mutex;
  std::shared_ptr<Scope> scope;  // The last one stays until the next opens, with its handles.
  std::terminate_handler previous_terminate = nullptr;
};

// Never destroyed: the exit handler needs it.
Process& process() {
  static auto* const instance = new Process;
  return *instance;
}

std::atomic<const Communicator*> current_handle = nullptr;
std::atomic<Scope*> open_scope = nullptr;
std::atomic<int> latest_world_rank = 0;
// A job has failed with no call telling the application, so the process must not end with status 0.
std::atomic<bool> has_untold_failure = false;

void print_untold_failure(Scope& scope) {
  try {
    scope.raise_if_untold();
  } catch (const Error&) {
    print_line(text_of(std::current_exception()));
    has_untold_failure = true;
  }
}

void at_exit(int code, void* /*unused*/) {
  const int status = code & 0xFF;
  if (Scope* scope = open_scope) {
    Job& job = scope->world().job();
    flush_output();
    const bool is_in_elastic_run = scope->generations() && scope->generations()->is_agreeing();
    if (status != 0 || job.watchdog.has_call_in_progress() || is_in_elastic_run) {
      const FailureLatch::CaughtInternally caught;
      scope->fail_and_disconnect(Failure::loss(
          job.placement.rank,
          fmt::format("rank {} exited with status {} inside its scope", job.placement.rank, code)));
      // A backend's `at_exit` may wait for the ranks that this has just failed.
      forget_exit_hooks();
    } else {
      scope->close();
    }
    if (status == 0) print_untold_failure(*scope);
  }
  if (status != 0) return;
  // glibc goes on with the remaining handlers and destructors, so the application loses no output.
  if (has_untold_failure) std::exit(1);
  SupervisorLink::find().report_lost_output();
  run_exit_hooks();
}

// This handler is not told the exit status, so even one that is not 0 becomes 1.
void at_quick_exit() {
  if (Scope* scope = open_scope) print_untold_failure(*scope);
  if (has_untold_failure) ::_exit(1);
}

// A rank that has left its job has done what was asked of it, even if `main` does not catch that.
void exit_if_left(const std::exception_ptr& exception) try {
  std::rethrow_exception(exception);
} catch (const LeftJob&) {
  print_line(text_of(exception));
  flush_output();
  ::_exit(0);
} catch (...) {  // NOLINT(bugprone-empty-catch)
}

[[noreturn]] void on_terminate() {
  Scope* scope = open_scope;
  if (const auto exception = std::current_exception(); scope != nullptr && exception != nullptr) {
    scope->fail_and_disconnect(blame_exception(scope->world().job().placement.rank, exception));
    exit_if_left(exception);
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
  Scope* scope = open_scope.exchange(nullptr);
  if (scope == nullptr) return;
  current_handle = nullptr;
  scope->abandon_in_child();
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

// The ranks that `cohort run` has announced may be gone, and the start-up would wait for them.
void refuse_outdated_launch(const Scope& earlier, const Launch& launch) {
  const Generations* generations = earlier.generations();
  if (generations == nullptr || launch.launcher != "cohort") return;
  if (generations->number() == 0 && !launch.elastic.is_newcomer) return;
  throw Error(
      "this process cannot open another scope: its elastic job has regrouped, so the ranks are no "
      "longer those that `cohort run` has started. Keep one scope open for the whole program");
}

}  // namespace

bool is_scope_open() noexcept { return open_scope != nullptr; }

std::optional<int> rank_in_open_scope() noexcept {
  return is_scope_open() ? std::optional(latest_world_rank.load()) : std::nullopt;
}

const Communicator& current_communicator() {
  if (const Communicator* handle = current_handle.load(std::memory_order_acquire)) return *handle;
  static const auto* const lone = new Communicator(Access::handle(make_lone_world()));
  return *lone;
}

void refuse_nested_scope() {
  if (open_scope == nullptr) return;
  throw Error(
      "scopes cannot be nested: this process is already a rank of an open job. End that "
      "Parallel or call finalize first, or use new_group");
}

std::shared_ptr<Scope> current_scope() {
  Scope* scope = open_scope;
  return scope != nullptr ? scope->shared_from_this() : nullptr;
}

std::shared_ptr<Scope> Scope::open(const std::string& backend, const Settings& settings,
                                   const Launch& launch, std::unique_ptr<Rendezvous> rendezvous) {
  Process& state = process();
  const std::lock_guard lock(state.mutex);
  refuse_nested_scope();
  if (state.scope != nullptr) refuse_outdated_launch(*state.scope, launch);
  install_process_hooks();
  reserve_descriptors(0);
  const auto scope = std::make_shared<Scope>();
  try {
    if (is_elastic(settings, launch)) {
      scope->generations_ = std::make_unique<Generations>(
          backend, settings, launch,
          [own = scope.get()](const auto& world) { own->publish(world); });
      scope->generations_->start();
    } else {
      scope->publish(join_job(backend, settings, launch, std::move(rendezvous)));
    }
  } catch (...) {
    precede_backends_exit_handlers();
    throw;
  }
  precede_backends_exit_handlers();
  if (scope->world().job().device.load() != Device{}) {
    // Handlers run in reverse, and the scope must close before the one that the device's runtime
    // has just added.
    static std::once_flag once;
    std::call_once(once, [] { ::on_exit(at_exit, nullptr); });
  }
  state.scope = scope;
  state.previous_terminate = std::set_terminate(on_terminate);
  open_scope = scope.get();
  current_handle = &scope->handles_.back();
  return scope;
}

void Scope::publish(const std::shared_ptr<Group>& world) {
  handles_.push_back(Access::handle(world));
  world_ = world.get();
  latest_world_rank = world->topology().rank;
  if (open_scope == this) current_handle = &handles_.back();
}

void Scope::close() noexcept {
  Process& state = process();
  if (open_scope != this) return;
  generations_ != nullptr ? generations_->close() : world().close();
  const std::lock_guard lock(state.mutex);
  current_handle = nullptr;
  open_scope = nullptr;
  if (std::get_terminate() == on_terminate) std::set_terminate(state.previous_terminate);
}

void Scope::close_quietly(bool unwinding) noexcept {
  if (open_scope != this) return;
  const int rank = world().job().placement.rank;
  if (unwinding)
    fail(
        {Failure::Kind::peer, rank, fmt::format("rank {} left its scope with an exception", rank)});
  close();
  print_untold_failure(*this);
}

void Scope::fail(Failure failure) {
  if (world().is_closed()) return;
  Job& job = world().job();
  if (generations_ == nullptr) return job.watchdog.report(failure);
  // All ranks have been told that they are too few, and some may still be saving their state.
  if (generations_->is_short()) return;
  if (job.failure.is_told() && job.failure.get().is_survivable()) {
    const Failure& loss = job.failure.get();
    failure = {loss.kind, loss.rank,
               loss.message + "; an elastic job survives that only inside Elastic::run"};
  }
  job.watchdog.report(failure);
  generations_->fail(failure);
}

void Scope::fail_and_disconnect(const Failure& failure) {
  if (generations_ != nullptr && generations_->is_short()) return close();
  // An elastic job takes the end of this process for a death like any other.
  if (generations_ == nullptr || !failure.is_survivable()) fail(failure);
  if (generations_ != nullptr) generations_->disconnect();
  world().job().disconnect();
}

void Scope::raise_if_untold() {
  FailureLatch& failure = world().job().failure;
  if (generations_ == nullptr) return failure.raise_if_untold();
  // A failure that ends an elastic job, or this process's part of it, is also its agent's ending.
  const bool has_failed = failure.await_if_failing();
  const bool is_told = has_failed && failure.is_told() && !failure.get().is_survivable();
  if (!is_told) generations_->raise_if_untold();
  if (!has_failed) failure.raise_closing_error();
}

void Scope::abandon_in_child() noexcept {
  world().abandon_in_child();
  if (generations_ == nullptr) return;
  generations_->abandon_in_child();
  // The thread that its destructor would join does not exist here.
  std::ignore = generations_.release();
}

std::string Scope::run(const std::function<std::string()>& body) {
  try {
    return body();
  } catch (...) {
    const Failure cause = blame_exception(world().job().placement.rank, std::current_exception());
    fail(cause);
    // The server blamed this rank for an exception whose text it could not know. If that exception
    // is the one that arrives here, the supervisor gets it as the better cause.
    if (world().job().watchdog.was_blamed_while_unwinding() &&
        !blames_own_rank(std::current_exception(), cause.rank)) {
      const SupervisorLink link = SupervisorLink::find();
      link.clear_cause();
      link.send_cause(cause);
    }
    throw;
  }
}

std::vector<std::string> Scope::gather_results(const std::string& result) {
  if (world().is_closed()) throw_scope_ended();
  std::vector<std::string> results;
  const auto gather = [&] {
    results = all_gather_bytes(world(), result, {}, Purpose::results,
                               {.file = "cohort::Parallel::run", .line = 0});
  };
  if (generations_ == nullptr) {
    gather();
  } else {
    generations_->agree([&] {
      if (!generations_->has_agreed() && !generations_->is_short())
        generations_->require_enough_ranks();
      gather();
    });
  }
  return results;
}

Failure blame_exception(int rank, const std::exception_ptr& exception) {
  constexpr std::size_t longest = 256 << 10;
  return {
      Failure::Kind::peer, rank,
      fmt::format("rank {} threw an exception: {}", rank, text_of(exception).substr(0, longest))};
}

}  // namespace cohort::detail
