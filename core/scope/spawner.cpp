#include "scope/spawner.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "cohort/codec.hpp"
#include "os/records.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "plugin/folders.hpp"
#include "scope/application.hpp"
#include "scope/choice.hpp"
#include "scope/worker.hpp"
#include "spawn/spawn.hpp"

namespace cohort::detail {
namespace {

// `outer` is what a launcher has said about the spawning process itself.
NodePlan plan_this_node(const Settings& settings, const Launch& outer) {
  NodePlan plan;
  plan.nproc_per_node = settings.nproc_per_node.value();
  plan.nnodes = settings.nnodes.value_or(1);
  plan.node_rank = settings.node_rank.value_or(0);
  if (std::int64_t{plan.nnodes} * plan.nproc_per_node > rank_limit) {
    throw Error(
        fmt::format("nnodes times nproc_per_node is more than the limit of {} ranks", rank_limit));
  }
  if (plan.nnodes > 1) {
    const bool has_url = lowercase(settings.init_method.value_or("env://")) != "env://";
    if (!has_url) check_master(apply_settings(outer, settings));
    const auto master = settings.master_addr ? settings.master_addr : outer.master_addr;
    if (!master && !has_url) {
      throw Error(
          fmt::format("nnodes is {}, so the nodes need a master: set master_addr (and "
                      "master_port), or init_method",
                      plan.nnodes));
    }
    if (!settings.node_rank) {
      throw Error(fmt::format("nnodes is {}, so node_rank must be set too", plan.nnodes));
    }
    plan.master_addr = master.value_or("");
    if (master) plan.master_port = outer.master_port.value_or(default_master_port);
    plan.job_id = outer.world_size > 1 ? outer.job_id : "";
  }
  if (outer.single_node_warning && !settings.nnodes)
    settings.log.warning(*outer.single_node_warning);

  // Applying the settings as a worker will checks init_method, and takes an address from it.
  Launch worker;
  worker.world_size = std::max(2, plan.world_size());
  worker = apply_settings(worker, settings);
  if (worker.master_addr) plan.master_addr = *worker.master_addr;
  if (worker.port_is_chosen) plan.master_port = worker.master_port.value();
  return plan;
}

std::string with_absolute_folders(const std::string& search_path) {
  std::vector<std::string> folders;
  for (const std::string& listed : split(search_path, ':')) {
    for (const std::filesystem::path& folder : resolve_path(listed)) folders.push_back(folder);
  }
  return join(folders, ":");
}

}  // namespace

bool should_spawn(const Settings& settings, const Launch& launch) {
  if (!settings.nproc_per_node) return false;
  if (launch.world_size == 1 && launch.knows_size) return true;
  if (settings.nnodes && (launch.is_per_node || (launch.join_error && settings.node_rank)))
    return true;
  if (launch.join_error) {
    throw Error(*launch.join_error + ". To spawn on each node, give nnodes and node_rank");
  }
  const int nproc = *settings.nproc_per_node;
  const bool whole_matches = launch.world_size == nproc * settings.nnodes.value_or(1);
  if (whole_matches && launch.local_size.value_or(nproc) == nproc) return false;
  if (!settings.nnodes && launch.local_size == nproc) return false;
  if (settings.nnodes && settings.node_rank) return true;
  throw Error(
      fmt::format("nproc_per_node is {}, but this process is already rank {} of {} under the "
                  "launcher {}; leave it out to join that job, or give nnodes and node_rank to "
                  "spawn on each node",
                  nproc, launch.rank, launch.world_size, quote(launch.launcher)));
}

Spawner::Spawner(const std::string& backend, Settings settings, const Launch& outer)
    : settings_(std::move(settings)), plan_(plan_this_node(settings_, outer)) {
  BackendChoice choice(backend, settings_);
  Launch workers;
  workers.world_size = plan_.world_size();
  const bool regroups = is_elastic(settings_, workers);
  if (regroups) choice.check_elastic();
  if (plan_.nnodes == 1)
    choice.decide(choice.candidates(!regroups), std::vector<int>(plan_.nproc_per_node, 0));
  choice.check_shape(plan_.nnodes, plan_.world_size());
  // The workers load the backend again, and the program may change directory before they start.
  backend_ = choice.name().find('/') == std::string::npos ? choice.name() : choice.backend().path;
  if (const auto& path = settings_.plugin_path) {
    settings_.given["plugin_path"] = with_absolute_folders(*path);
  }
  if (const Backend* chosen = choice.own_world()) mpi_backend_ = *chosen;
  if (mpi_backend_ && plan_.nnodes > 1) {
    throw Error(
        fmt::format("the backend {} cannot spawn on several nodes; start the program with "
                    "mpirun, and leave out nproc_per_node",
                    quote(mpi_backend_->name)));
  }
}

std::vector<std::string> Spawner::run(const std::function<std::string(int)>& body, bool has_result,
                                      const std::string& worker_name,
                                      const std::string& arguments) const {
  WorkerTask task{backend_, settings_.given,
                  has_result && (plan_.nnodes > 1 || settings_.min_ranks), worker_name, arguments};
  if (plan_.nnodes == 1) task.settings["token"] = random_token();
  WorkerProgram program;
  if (worker_name.empty()) {
    program.body = [&](WorkerSockets sockets) { return run_worker(task, sockets, body); };
  } else {
    check_worker_can_start(worker_name);
    program.task = encode_record(task);
  }
  std::vector<std::string> results = spawn_workers(program, plan_, settings_, mpi_backend_);
  if (task.gathers_results) return decode<std::vector<std::string>>(results[0]);
  return results;
}

}  // namespace cohort::detail
