#include "spawn/spawn.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cohort/codec.hpp"
#include "cohort/detail/limits.hpp"
#include "device/gpu.hpp"
#include "os/signals.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "scope/choice.hpp"
#include "scope/worker.hpp"
#include "spawn/external_launcher.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::detail {
namespace {

constexpr const char* other_form =
    "run a cohort::Worker instead, which starts fresh copies of the program";

bool mpi_has_started() {
  int started = 0;
  void* query = ::dlsym(RTLD_DEFAULT, "MPI_Initialized");
  return query != nullptr && reinterpret_cast<int (*)(int*)>(query)(&started) == 0 && started != 0;
}

void refuse_fatal_fork() {
  const auto refuse = [](const std::string& what) {
    throw Error(
        fmt::format("cannot fork workers after {} has started in this process; spawn before "
                    "that, or {}",
                    what, other_form));
  };
  if (mpi_has_started()) refuse("MPI");
  if (cuda_has_started()) refuse("CUDA");
  for (const Backend& backend : loaded_backends()) {
    if (backend.has(COHORT_FORK_UNSAFE)) refuse("the backend " + quote(backend.name));
  }
}

// Called after the fork, because libraries that are ready for one, such as OpenBLAS, have stopped
// their threads by then.
void warn_of_threads(const Log& log) {
  static std::atomic<bool> warned = false;
  if (warned || thread_count() <= 1) return;
  // A thread stays listed for a moment after it has been joined.
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const int others = thread_count() - 1;
  if (others <= 0 || warned.exchange(true)) return;
  log.warning(
      fmt::format("forked workers from a process with {} other thread{}, whose locks stay "
                  "locked in them; if they hang, {}",
                  others, others == 1 ? "" : "s", other_form));
}

std::vector<std::string> own_command() {
  std::vector<std::string> command;
  std::ifstream arguments("/proc/self/cmdline");
  for (std::string argument; std::getline(arguments, argument, '\0');) command.push_back(argument);
  command.resize(std::max<std::size_t>(command.size(), 1));
  // The real name looks better in ps, but only the link survives a rebuild of the program.
  std::error_code ignored;
  const std::filesystem::path link = "/proc/self/exe";
  const std::filesystem::path file = std::filesystem::read_symlink(link, ignored);
  command[0] = std::filesystem::equivalent(link, file, ignored) ? file : link;
  return command;
}

std::vector<std::string> results_of(JobOutcome outcome, bool gathered) {
  if (outcome.signal != 0 && (outcome.failure || outcome.signal != SIGTERM)) {
    // The application's own handler is back, or the default, which ends the process.
    std::raise(outcome.signal);
    throw SpawnError("the job was interrupted by " + name_signal(outcome.signal));
  }
  if (outcome.failure) throw SpawnError(outcome.failure->message, outcome.failure->rank);
  if (gathered) return decode<std::vector<std::string>>(outcome.results[0].value());
  std::vector<std::string> results;
  results.reserve(outcome.results.size());
  for (auto& result : outcome.results) results.push_back(std::move(result.value()));
  return results;
}

}  // namespace

bool should_spawn(const Settings& settings, const Launch& launch) {
  if (!settings.nproc_per_node) return false;
  if (launch.world_size == 1 && launch.knows_size) return true;
  if (settings.nnodes && (launch.is_per_node || (launch.obstacle && settings.node_rank)))
    return true;
  if (launch.obstacle) {
    throw Error(*launch.obstacle + ". To spawn on each node, give nnodes and node_rank");
  }
  const int nproc = *settings.nproc_per_node;
  const bool whole_matches = launch.world_size == nproc * settings.nnodes.value_or(1);
  if (whole_matches && launch.local_size.value_or(nproc) == nproc) return false;
  if (!settings.nnodes && launch.local_size == nproc) return false;
  if (settings.nnodes && settings.node_rank) return true;
  throw Error(
      fmt::format("nproc_per_node is {}, but this process is already rank {} of {} under the "
                  "launcher {}; leave "
                  "it out to join that job, or give nnodes and node_rank to spawn on each node",
                  nproc, launch.rank, launch.world_size, quote(launch.launcher)));
}

Spawner::Spawner(const std::string& backend, Settings settings, const Launch& outer)
    : settings_(std::move(settings)) {
  plan_.nproc_per_node = settings_.nproc_per_node.value();
  plan_.nnodes = settings_.nnodes.value_or(1);
  plan_.node_rank = settings_.node_rank.value_or(0);
  const bool has_url = lowercase(settings_.init_method.value_or("env://")) != "env://";
  if (std::int64_t{plan_.nnodes} * plan_.nproc_per_node > rank_limit) {
    throw Error(
        fmt::format("nnodes times nproc_per_node is more than the limit of {} ranks", rank_limit));
  }
  if (plan_.nnodes > 1) {
    if (!has_url) check_master(apply_settings(outer, settings_));
    const auto master = settings_.master_addr ? settings_.master_addr : outer.master_addr;
    if (!master && !has_url) {
      throw Error(
          fmt::format("nnodes is {}, so the nodes need a master: set master_addr (and "
                      "master_port), or init_method",
                      plan_.nnodes));
    }
    if (!settings_.node_rank) {
      throw Error(fmt::format("nnodes is {}, so node_rank must be set too", plan_.nnodes));
    }
    plan_.master_addr = master.value_or("");
    if (master) plan_.master_port = outer.master_port.value_or(default_master_port);
    plan_.job_id = outer.world_size > 1 ? outer.job_id : "";
  }
  if (outer.sign_of_wider_job && !settings_.nnodes) settings_.log.warning(*outer.sign_of_wider_job);

  // This also checks init_method, and takes an address from it.
  Launch member;
  member.world_size = std::max(2, plan_.nnodes * plan_.nproc_per_node);
  member = apply_settings(member, settings_);
  if (member.master_addr) plan_.master_addr = *member.master_addr;
  if (member.port_is_chosen) plan_.master_port = member.master_port.value();

  BackendChoice choice(backend, settings_);
  if (plan_.nnodes == 1) choice.decide_for_one_node(plan_.nproc_per_node);
  choice.check_shape(plan_.nnodes, plan_.nnodes * plan_.nproc_per_node);
  // The workers load the backend again, and the program may change directory before they start.
  backend_ = choice.name().find('/') == std::string::npos ? choice.name() : choice.backend().path;
  if (settings_.plugin_path) {
    std::vector<std::string> folders;
    for (const std::string& listed : split(*settings_.plugin_path, ':')) {
      for (const std::filesystem::path& folder : resolve_path(listed)) folders.push_back(folder);
    }
    settings_.given["plugin_path"] = join(folders, ":");
  }
  if (const Backend* chosen = choice.own_world()) own_world_ = *chosen;
  if (own_world_ && plan_.nnodes > 1) {
    throw Error(
        fmt::format("the backend {} cannot spawn on several nodes; start the program with "
                    "mpirun, and leave out nproc_per_node",
                    quote(own_world_->name)));
  }
}

std::vector<std::string> Spawner::run(const std::function<std::string(int)>& body, bool has_result,
                                      const std::string& worker,
                                      const std::string& arguments) const {
  if (worker.empty()) {
    refuse_fatal_fork();
  } else {
    check_worker_can_start(worker);
  }
  reserve_descriptors(plan_.nproc_per_node);
  NodePlan plan = plan_;
  WorkerTask task{backend_, settings_.given, -1, -1, has_result && plan.nnodes > 1,
                  worker,   arguments};
  Fd listener;
  if (plan.nnodes == 1) {
    listener = listen_on({plan.master_addr == "::1" ? "::1" : "127.0.0.1", plan.master_port});
    const Endpoint bound = local_endpoint(listener.get());
    plan.master_addr = bound.host;
    plan.master_port = bound.port;
    plan.job_id = random_token();
    task.settings["token"] = random_token();
  }
  std::optional<ExternalLauncher> launcher;
  if (own_world_) launcher.emplace(*own_world_, plan.nproc_per_node);

  JobOutcome outcome;
  {
    Supervisor supervisor(settings_, plan.nnodes * plan.nproc_per_node);
    const Environment environment = current_environment();
    for (int local_rank = 0; local_rank < plan.nproc_per_node; ++local_rank) {
      // Each descriptor is closed here once its worker has it, so no later worker inherits it.
      const Fd server = std::exchange(listener, {});
      const Fd stub = launcher ? launcher->listen_for_stub(local_rank) : Fd();
      task.listener = server.get();
      task.stub_listener = stub.get();
      Child child{.rank = (plan.node_rank * plan.nproc_per_node) + local_rank,
                  .environment = worker_environment(plan, local_rank, environment),
                  .keep = {server.get(), stub.get()},
                  .owes_result = true};
      if (worker.empty()) {
        child.body = [&] { return run_worker(task, body); };
      } else {
        child.command = own_command();
        child.environment[worker_variable] = "1";
        // The copy starts where this program did, so that a relative rpath or LD_LIBRARY_PATH
        // holds.
        std::error_code ignored;
        task.folder = std::filesystem::current_path(ignored);
        if (!task.folder.empty()) child.folder = starting_folder();
        child.task = encode_task(task);
      }
      supervisor.start(child);
    }
    if (launcher) launcher->start(supervisor);
    if (worker.empty()) warn_of_threads(settings_.log);
    outcome = supervisor.wait();
  }
  if (launcher && outcome.failure) {
    std::string& message = outcome.failure->message;
    const std::string limits = name_limits_near_mpi(plan.nproc_per_node);
    if (!limits.empty()) message += "; " + limits;
    // MPI tells the launcher why it cannot start. Of later failures the launcher knows little.
    const std::string said = outcome.has_joined ? "" : launcher->finish();
    if (message.find(said) == std::string::npos) message += said;
  }
  launcher.reset();
  return results_of(std::move(outcome), task.gathers_results);
}

}  // namespace cohort::detail
