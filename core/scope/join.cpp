#include "scope/join.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/detail/limits.hpp"
#include "control/store_client.hpp"
#include "launch/interfaces.hpp"
#include "os/alarm.hpp"
#include "os/capacity.hpp"
#include "os/forced_exit.hpp"
#include "os/interruption.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "scope/exit.hpp"
#include "scope/server_search.hpp"
#include "spawn/binding.hpp"
#include "tracing/collection.hpp"

namespace cohort::detail {
namespace {

// A scope's control plane is served by rank 0, which is where every rendezvous leads.
constexpr int scope_server_rank = 0;

// The `trace` setting, or else on a backend that negotiates as Horovod does, HOROVOD_TIMELINE.
std::optional<std::string> trace_path(const Settings& settings, const Backend& backend) {
  const bool is_given = lookup(settings.given, "trace").has_value();
  if (is_given || !backend.has(COHORT_NEGOTIATED)) return settings.trace;
  return lookup(current_environment(), "HOROVOD_TIMELINE");
}

// Collective, if the settings ask for a trace or a summary.
void start_tracing(Group& world) {
  Job& job = world.job();
  const Placement& placement = job.placement;
  auto path = trace_path(job.settings, job.backend);
  if (!path && !job.settings.summary) return;
  try {
    // The program may change its working directory before the end.
    if (path) path = std::filesystem::absolute(*path);
    if (path && placement.rank == 0) check_trace_file(*path);
  } catch (const std::exception&) {
    job.watchdog.fail({Failure::Kind::other, placement.rank, text_of(std::current_exception())});
  }
  // Nodes have clocks of their own. The end of a warmed-up barrier is an instant that they share.
  for (int round = 0; round < 3; ++round) {
    world.call({Operation::barrier, {.timeout = job.settings.startup_timeout}});
  }
  job.tracer = std::make_unique<Tracer>(placement, std::move(path));
  // Unlike a barrier, this cannot fail on a slow rank because a quick one has failed after it.
  const StartupWatch watch(job.watchdog, job.settings.startup_timeout);
  StoreClient(job.control)
      .fold(world.topology().id + "/tracing", placement.rank, placement.world_size(), "",
            [](std::string& /*ours*/, const std::string& /*theirs*/) {});
}

// Warns of a start-up call that precedes the control plane, and ends the process at the timeout.
class StartupAlarm {
 public:
  StartupAlarm(const Settings& settings, const std::string& what)
      : stall_(settings.stall_warning < settings.startup_timeout ? settings.stall_warning : forever,
               [&settings, what] {
                 settings.log.warning(text("is stalled after", settings.stall_warning, what));
               }),
        timeout_(settings.startup_timeout, [&settings, what] {
          const std::string message = text("timed out after", settings.startup_timeout, what);
          SupervisorLink::find().send_cause({Failure::Kind::timeout, -1, message});
          print_line(message);
          force_exit(message);
        }) {}

 private:
  static std::string text(const char* state, Seconds time, const std::string& what) {
    return fmt::format("start-up {} {}, waiting for all ranks to start {}", state,
                       name_duration(time), what);
  }

  Alarm stall_;
  Alarm timeout_;
};

// The steps of `join_job`. A backend with its own world, which is MPI, starts before the control
// plane, since only it can tell the ranks. Any other starts after it, from its store.
class Joiner {
 public:
  Joiner(std::shared_ptr<Job> job, const std::string& backend, Launch launch,
         std::optional<GenerationStart> generation, std::unique_ptr<Rendezvous> rendezvous)
      : job_(std::move(job)),
        settings_(job_->settings),
        choice_(backend, settings_),
        launch_(std::move(launch)),
        generation_(generation),
        rendezvous_(std::move(rendezvous)) {}

  std::shared_ptr<Group> join() {
    if (launch_.join_error && (launch_.knows_size || !launch_.starts_mpi))
      throw Error(*launch_.join_error);
    if (const Backend* backend = choice_.own_world()) {
      start_own_world(*backend);
    } else if (!launch_.knows_size) {
      // An MPI that does not suit the launcher may end the process, which is worse than the error.
      if (!launch_.has_pmi_server) throw Error(launch_.join_error.value());
      adopt_ranks_of(*start_temporary_mpi());
    }
    // An elastic job has told the supervisor already, before its first generation.
    std::optional<SupervisorLink::Joining> joining;
    if (!generation_) joining.emplace(launch_.world_size, settings_);
    join_control_plane();
    if (joining) joining->note_admission();
    if (!generation_ || generation_->number == 0) report_unused_binding(settings_, launch_);

    const StartupWatch watch(job_->watchdog, settings_.startup_timeout);
    try {
      take_placement(*job_->control.await_membership());
      return start_backend();
    } catch (const BackendFailure& failure) {
      job_->watchdog.fail_call(watch.recorder(), Inquiry::Reason::transport, failure.what());
    } catch (const std::exception&) {
      // The server does not know of an interruption, and would take this rank for dead.
      if (!generation_ && job_->failure.is_set()) job_->control.send(Failed{job_->failure.get()});
      job_->watchdog.fail({Failure::Kind::other, -1, text_of(std::current_exception())});
    }
  }

 private:
  std::unique_ptr<BackendInstance> start_before_control_plane(const Backend& backend) {
    call_at_exit(backend, settings_, launch_.rank);
    const StartupAlarm alarm(settings_, "the backend " + quote(backend.name));
    try {
      // The ranks' nodes are not known yet.
      const Placement announced{launch_.rank, std::vector<int>(launch_.world_size, 0)};
      return std::make_unique<BackendInstance>(job_->plugin_services(), backend,
                                               Topology::world(announced));
    } catch (const BackendFailure& failure) {
      if (!launch_.join_error) throw Error(failure.what());
      throw Error(fmt::format("{}. MPI could not tell: {}", *launch_.join_error, failure.what()));
    }
  }

  void start_own_world(const Backend& backend) {
    if (launch_.world_size > 1 && !launch_.starts_mpi) {
      throw Error(fmt::format(
          "the backend {} cannot start under the launcher {} ({}): each of its {} ranks would be a "
          "world of one. Use mpirun or srun --mpi=pmix, or choose another backend",
          quote(backend.name), quote(launch_.launcher), launch_.reason, launch_.world_size));
    }
    job_->backend_settings = choice_.own_settings();
    instance_ = start_before_control_plane(backend);
    adopt_ranks_of(*instance_);
  }

  void adopt_ranks_of(const BackendInstance& instance) {
    const int rank = instance.reported_rank();
    const int size = instance.reported_size();
    if (launch_.is_rank_given && (rank != launch_.rank || size != launch_.world_size)) {
      throw Error(fmt::format(
          "this process was to be rank {} of {}, but the backend {} makes it rank {} of {}",
          launch_.rank, launch_.world_size, quote(instance.backend().name), rank, size));
    }
    // The application has chosen some of the launcher's ranks, or put them in another order.
    if (rank != launch_.rank || (launch_.knows_size && size != launch_.world_size)) {
      launch_.local_rank.reset();
    }
    launch_.rank = rank;
    launch_.world_size = size;
    launch_.join_error.reset();
  }

  // A job on another backend may need MPI just to learn its ranks, or to find the server.
  std::unique_ptr<BackendInstance> start_temporary_mpi() {
    for (const Backend& backend : automatic_backends(settings_)) {
      if (backend.has(COHORT_OWN_WORLD)) return start_before_control_plane(backend);
    }
    throw Error(launch_.join_error.value_or("no MPI plugin can run here"));
  }

  // Returns rank 0's text on every rank.
  std::string broadcast_through_mpi(const std::string& text) {
    const std::unique_ptr<BackendInstance> temporary =
        instance_ == nullptr ? start_temporary_mpi() : nullptr;
    const BackendInstance& instance = instance_ != nullptr ? *instance_ : *temporary;
    constexpr std::size_t room = 2048;
    std::string ours = text;
    ours.resize(room);
    std::string all(room * launch_.world_size, '\0');
    const StartupAlarm alarm(settings_, "their scope");
    try {
      instance.submit(
          make_call(COHORT_ALL_GATHER, as_bytes(ConstBuffer(ours)), as_bytes(Buffer(all)), room));
    } catch (const BackendFailure& failure) {
      throw Error(failure.what());
    }
    return all.substr(0, std::min(all.find('\0'), room));
  }

  [[nodiscard]] Hello hello() const {
    Hello hello;
    hello.generation = generation_ ? generation_->number : 0;
    hello.rank = launch_.rank;
    hello.world_size = launch_.world_size;
    hello.hostname = host_name();
    hello.launcher_node = launch_.node_rank.value_or(-1);
    hello.launcher_local_rank = launch_.local_rank.value_or(-1);
    hello.shared_settings = shared_settings(choice_, settings_);
    hello.backends = choice_.candidates(launch_.starts_mpi);
    hello.cpus = allowed_cpus();
    hello.cpu_quota = cpu_quota();
    return hello;
  }

  void join_control_plane() {
    if (rendezvous_ == nullptr && launch_.world_size > 1) {
      rendezvous_ = make_rendezvous(
          launch_, settings_, current_environment(),
          [this](const std::string& text) { return broadcast_through_mpi(text); },
          instance_ != nullptr);
    }
    const std::string token = admission_token(launch_, settings_);
    if (launch_.rank != scope_server_rank) {
      return job_->watchdog.start(search_.connect(*rendezvous_, {token, "", hello()}), launch_.rank,
                                  scope_server_rank);
    }

    Fd listener = rendezvous_ != nullptr ? rendezvous_->listen(search_.deadline()) : Fd();
    const Hello own = hello();
    // Other launchers kill the survivors before they can print, so the cause is printed here. A
    // supervisor of ours reports it itself, and a lone rank has its exception.
    const bool prints = !SupervisorLink::find() && launch_.world_size > 1;
    const bool is_elastic = generation_.has_value();
    job_->server = std::make_unique<Server>(
        std::move(listener),
        Admission{.world_size = launch_.world_size,
                  .server_rank = scope_server_rank,
                  .generation = own.generation,
                  .rendezvous_id = rendezvous_ != nullptr ? rendezvous_->id() : "",
                  .token = token,
                  .shared_settings = own.shared_settings,
                  .node_timeout = settings_.node_timeout,
                  .shares_listener = is_elastic},
        [prints, is_elastic](const Failure& failure) {
          if (prints && !(is_elastic && failure.is_survivable())) print_line(failure.message);
        });
    Fd connection = job_->server->take_own_connection();
    greet_own_server(connection, own);
    job_->watchdog.start(std::move(connection), launch_.rank, scope_server_rank);
  }

  void take_placement(const Membership& membership) {
    rendezvous_.reset();
    Placement placement{
        .rank = launch_.rank, .nodes = membership.nodes, .launcher = launch_.launcher};
    const Topology world = Topology::world(placement);
    const int node = world.nodes[world.rank];
    const bool repeats = std::ranges::count(membership.nodes_with_repeated_local_ranks, node) != 0;
    placement.local_rank =
        repeats ? world.local_rank : launch_.local_rank.value_or(world.local_rank);
    placement.device_rank =
        generation_.value_or(GenerationStart()).device_rank.value_or(placement.local_rank);
    placement.is_oversubscribed = std::ranges::count(membership.oversubscribed_nodes, node) != 0;
    // Ranks on the server's node may have reached it over loopback, which the other nodes cannot.
    placement.address =
        data_address(settings_, current_environment(), world.node_count == 1,
                     node == membership.nodes[membership.server_rank] ? membership.server_address
                                                                      : search_.local_address());
    job_->placement = std::move(placement);
    choice_.decide(membership.backends, membership.nodes);
    choice_.check_shape(world.node_count, world.size());
    job_->backend = choice_.backend();
    if (instance_ == nullptr) job_->backend_settings = choice_.own_settings();
  }

  std::shared_ptr<Group> start_backend() {
    const Placement& placement = job_->placement;
    if (instance_ != nullptr) {
      instance_->replace_topology(Topology::world(placement));
    } else {
      call_at_exit(job_->backend, settings_, placement.rank);
      instance_ = std::make_unique<BackendInstance>(job_->plugin_services(), job_->backend,
                                                    Topology::world(placement));
    }
    instance_->agree_on_capabilities();
    settings_.log.debug(fmt::format("rank {} of {} joined on {} from {}", placement.rank,
                                    placement.world_size(), job_->backend.name, placement.address));
    return std::make_shared<Group>(job_, std::move(instance_));
  }

  std::shared_ptr<Job> job_;
  const Settings& settings_;
  ServerSearch search_{settings_};
  BackendChoice choice_;
  Launch launch_;
  std::optional<GenerationStart> generation_;  ///< Only in an elastic job.
  std::unique_ptr<Rendezvous> rendezvous_;
  std::unique_ptr<BackendInstance> instance_;
};

std::shared_ptr<Group> run_joiner(std::shared_ptr<Job> job, const std::string& backend,
                                  Launch launch, std::optional<GenerationStart> generation,
                                  std::unique_ptr<Rendezvous> rendezvous) {
  try {
    auto world =
        Joiner(std::move(job), backend, std::move(launch), generation, std::move(rendezvous))
            .join();
    start_tracing(*world);
    return world;
  } catch (const std::system_error& error) {
    const std::string limit = name_limit(error.code().value());
    throw Error(
        fmt::format("start-up failed: {}{}{}", error.what(), limit.empty() ? "" : "; ", limit));
  } catch (const std::bad_alloc&) {
    throw Error("start-up failed: " + describe_errno(ENOMEM));
  }
}

}  // namespace

std::shared_ptr<Group> join_job(const std::string& backend, const Settings& settings, Launch launch,
                                std::unique_ptr<Rendezvous> rendezvous) {
  const auto job = std::make_shared<Job>(settings);
  const InterruptibleStartup startup([job, rank = launch.rank](const std::string& reason) {
    job->control.interrupt({Failure::Kind::other, rank, fmt::format("rank {}'s {}", rank, reason)});
  });
  return run_joiner(job, backend, std::move(launch), std::nullopt, std::move(rendezvous));
}

std::shared_ptr<Group> join_generation(std::shared_ptr<Job> job, const std::string& backend,
                                       Launch launch, const GenerationStart& generation,
                                       std::unique_ptr<Rendezvous> rendezvous) {
  return run_joiner(std::move(job), backend, std::move(launch), generation, std::move(rendezvous));
}

std::shared_ptr<Group> make_idle_world(const Settings& settings, Placement placement,
                                       Backend backend, const Failure& refusal) {
  const auto job = std::make_shared<Job>(settings);
  job->placement = std::move(placement);
  job->backend = std::move(backend);
  job->failure.set(refusal);
  job->failure.mark_told();
  // This backend can be created for any ranks without communicating.
  const Backend stand_in{.name = "store", .path = "", .table = store_plugin()};
  auto instance = std::make_unique<BackendInstance>(job->plugin_services(), stand_in,
                                                    Topology::world(job->placement));
  instance->assume_least_capabilities();
  return std::make_shared<Group>(job, std::move(instance));
}

std::string shared_settings(const BackendChoice& choice, const Settings& settings) {
  const auto on_or_off = [](bool value) { return value ? "on" : "off"; };
  const bool is_open = choice.name() == "auto";
  const bool traces =
      is_open ? settings.trace.has_value() : trace_path(settings, choice.backend()).has_value();
  std::string text = fmt::format("backend={} checks={} force_fallbacks={} trace={} summary={}",
                                 is_open ? "auto" : choice.backend().name,
                                 on_or_off(settings.checks), on_or_off(settings.force_fallbacks),
                                 on_or_off(traces), on_or_off(settings.summary));
  if (settings.host_backend) text += " host_backend=" + *settings.host_backend;
  if (settings.min_ranks) text += fmt::format(" min_ranks={}", *settings.min_ranks);
  return text;
}

}  // namespace cohort::detail
