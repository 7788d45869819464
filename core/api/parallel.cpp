// Parallel, initialize and finalize: each either joins a job or hands over to the Spawner.
#include "cohort/parallel.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>

#include "os/forced_exit.hpp"
#include "os/interruption.hpp"
#include "os/text.hpp"
#include "scope/choice.hpp"
#include "scope/scope.hpp"
#include "scope/spawner.hpp"
#include "settings/settings.hpp"

namespace cohort {
namespace {

using namespace detail;

// The process in which a spawning scope is open. Its forked workers are not that process.
std::atomic<pid_t> spawning_process = 0;

void refuse_nesting() {
  refuse_nested_scope();
  if (spawning_process != ::getpid()) return;
  throw Error("scopes cannot be nested: a Parallel that spawns is still open in this process");
}

void warn_of_misspelt_variables(const std::string& backend, const Settings& settings,
                                const Environment& environment) {
  std::map<std::string, std::string> hints = misspelt_variables(environment);
  if (hints.empty()) return;
  for (const auto& own : BackendChoice(backend, settings).own_settings()) {
    hints.erase(variable_of(own.first));
  }
  for (const auto& [name, hint] : hints) {
    settings.log.warning(
        fmt::format("the variable {} is not one of cohort's{}", quote(name), hint));
  }
}

Settings prepare_scope(const std::string& backend, const Options& options) {
  refuse_nesting();
  open_standard_descriptors();
  const Environment environment = current_environment();
  Settings settings = resolve_settings(options, environment);
  warn_of_misspelt_variables(backend, settings, environment);
  return settings;
}

std::shared_ptr<Scope> join(const std::string& backend, const Settings& settings,
                            const Launch& launch) {
  const Launch placed = apply_settings(launch, settings);
  for (const std::string& warning : placed.warnings) settings.log.warning(warning);
  return Scope::open(backend, settings, placed, nullptr);
}

}  // namespace

struct Parallel::State {
  std::optional<Spawner> spawner;
  std::shared_ptr<Scope> scope;
  int exceptions_at_start = std::uncaught_exceptions();
};

Parallel::Parallel(const std::string& backend, const Options& options)
    : state_(std::make_unique<State>()) {
  const Settings settings = prepare_scope(backend, options);
  const Launch launch = current_launch();
  if (should_spawn(settings, launch)) {
    state_->spawner.emplace(backend, settings, launch);
    spawning_process = ::getpid();
  } else {
    state_->scope = join(backend, settings, launch);
  }
}

Parallel::Parallel(const std::string& backend, KeyValueStore& store, int rank, int world_size,
                   const Options& options)
    : state_(std::make_unique<State>()) {
  const Settings settings = prepare_scope(backend, options);
  const Launch launch = launch_with_given_rank(rank, world_size);
  if (settings.min_ranks) {
    throw Error(
        "min_ranks makes a job elastic, but the ranks of a job on the application's store, such as "
        "a backend of torch.distributed, cannot change; leave it out");
  }
  state_->scope =
      Scope::open(backend, settings, launch, make_store_rendezvous(store, launch, settings));
}

Parallel::~Parallel() {
  if (state_->spawner) {
    spawning_process = 0;
  } else {
    state_->scope->close_quietly(std::uncaught_exceptions() > state_->exceptions_at_start);
  }
}

std::vector<std::string> Parallel::run_encoded(const std::function<std::string(int)>& body,
                                               bool has_result, const std::string& worker,
                                               const std::string& arguments) {
  if (state_->spawner) {
    refuse_nested_scope();
    return state_->spawner->run(body, has_result, worker, arguments);
  }
  Scope& scope = *state_->scope;
  if (scope.world().is_closed()) throw_scope_ended();
  const std::string result =
      scope.run([&] { return body(scope.world().job().placement.device_rank); });
  scope.raise_if_untold();
  return has_result ? scope.gather_results(result) : std::vector<std::string>();
}

void initialize(const std::string& backend, const Options& options) {
  const Settings settings = prepare_scope(backend, options);
  const Launch launch = current_launch();
  if (should_spawn(settings, launch) && *settings.nproc_per_node > 1) {
    throw Error(
        "initialize cannot spawn, since it has no function to run; use Parallel or spawn with "
        "nproc_per_node, or start the program with `cohort run`");
  }
  join(backend, settings, launch);
}

void abort_job(const std::string& reason) {
  constexpr std::size_t longest = 256 << 10;
  if (InterruptibleStartup::interrupt(reason.substr(0, longest))) return;
  const std::shared_ptr<Scope> scope = current_scope();
  if (scope == nullptr) return;
  Job& job = scope->world().job();
  const int rank = job.placement.rank;
  const Failure failure{
      Failure::Kind::peer, rank,
      fmt::format("rank {} aborted the job: {}", rank, reason.substr(0, longest))};
  // A rank that is leaving has no more part in the job, and only stops waiting for the others.
  scope->world().is_closed() ? job.control.interrupt(failure) : scope->fail(failure);
}

bool is_initialized() noexcept { return is_scope_open(); }

ForcedExitHandler set_forced_exit_handler(ForcedExitHandler handler) noexcept {
  return forced_exit_handler.exchange(handler);
}

void finalize() {
  const std::shared_ptr<Scope> scope = current_scope();
  if (scope == nullptr) return;
  scope->close();
  scope->raise_if_untold();
}

}  // namespace cohort
