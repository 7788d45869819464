// Decides which of the launchers whose variables are set has started this process.
#include "launch/launch.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "cohort/error.hpp"
#include "launch/launchers.hpp"
#include "os/process.hpp"

namespace cohort::detail {
namespace {

// `worker_environment` sets both. The first equals TORCHELASTIC_RUN_ID, unless a torchrun that the
// worker has started has replaced the latter. The second lists the fingerprints of the launchers
// whose variables the worker has merely inherited.
constexpr const char* run_id_variable = "COHORT_RUN_ID";
constexpr const char* outer_launchers_variable = "COHORT_RUN_INSIDE";

// Whether the launcher's variables are set, and were not there before cohort started this process.
bool has_started_us(const Launcher& launcher, const Variables& variables, Launcher::Starts kind) {
  const std::string outer = variables.text(outer_launchers_variable);
  return launcher.starts == kind && launcher.applies(variables) &&
         outer.find(launcher.fingerprint(variables)) == outer.npos;
}

// The innermost launcher of this kind, or null.
const Launcher* find_launcher(const Variables& variables, Launcher::Starts kind) {
  for (const Launcher& launcher : launchers) {
    if (has_started_us(launcher, variables, kind)) return &launcher;
  }
  return nullptr;
}

Launch read_torchrun_or_cohort(const Environment& environment) {
  const Variables variables(environment);
  const bool is_own = variables.text(run_id_variable) == variables.text("TORCHELASTIC_RUN_ID");
  const Launcher* inner = is_own ? find_launcher(variables, Launcher::Starts::ranks) : nullptr;
  if (inner == nullptr) {
    Launch launch = torchrun_launcher.read(variables);
    if (is_own) launch.launcher = "cohort";
    if (is_own) launch.elastic = ElasticLaunch::parse(variables.text(elastic_variable));
    launch.reason = fmt::format("{} is set", is_own ? run_id_variable : "TORCHELASTIC_RUN_ID");
    launch.port_is_chosen = false;
    return launch;
  }
  // One of cohort's workers has started `inner`, whose ranks inherit that worker's rank and master.
  Environment rest = environment;
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "RANK"}) rest.erase(name);
  if (variables.get("WORLD_SIZE") == variables.get("ROLE_WORLD_SIZE")) rest.erase("WORLD_SIZE");
  return inner->read(Variables(rest));
}

bool has_rank_and_size(const Variables& variables) {
  return variables.has("RANK") && variables.has("WORLD_SIZE");
}

[[noreturn]] void refuse_leftovers(const std::string& conflict) {
  throw Error(conflict + "; RANK and WORLD_SIZE are left over from outside the job, so unset them");
}

// Decides between a launcher and RANK and WORLD_SIZE, if those are set too. Either a script copied
// the launcher's numbers, or they are left over from outside the job, or each of the launcher's
// tasks started workers of its own. Only the last makes the world larger, and overrules it.
Launch read_unless_overruled(const Variables& variables, const Launcher& launcher) {
  Launch launch = launcher.read(variables);
  if (!has_rank_and_size(variables)) return launch;
  const std::string conflict =
      fmt::format("{} and {}, but {} ({}) made this rank {}{}", variables.phrase("RANK"),
                  variables.phrase("WORLD_SIZE"), launch.launcher, launcher.rank, launch.rank,
                  launch.knows_size ? fmt::format(" of {}", launch.world_size) : "");
  const auto size = variables.integer("WORLD_SIZE");
  if (launch.knows_size && !(size > launch.world_size)) {
    if (size != launch.world_size || variables.integer("RANK") != launch.rank) {
      launch.warnings.push_back(conflict + ", which wins");
    }
    return launch;
  }

  Launch plain = plain_launcher.read(variables);
  plain.reason = conflict;
  // Whatever starts workers on a node gives them local ranks, and numbers them in the tasks' order.
  const int each =
      launch.knows_size ? plain.world_size / launch.world_size : plain.local_size.value_or(1);
  if (plain.local_rank && plain.rank / each == launch.rank) return plain;
  const bool leaves_room =
      plain.rank >= launch.rank && plain.world_size - plain.rank >= launch.world_size - launch.rank;
  if (launch.knows_size && !leaves_room && !plain.local_rank) refuse_leftovers(conflict);
  plain.warnings.push_back(conflict + "; the former win, so unset them if they are left over");
  return plain;
}

// How many nodes a scheduler has set aside for the batch script or shell that started this process.
std::int64_t count_allocated_nodes(const Variables& variables) {
  const auto count = [&](const char* name) { return variables.integer(name).value_or(1); };
  const std::int64_t lsf_hosts = std::ssize(split(variables.text("LSB_MCPU_HOSTS"), ' ')) / 2;
  return std::max({count("SLURM_JOB_NUM_NODES"), count("PBS_NUM_NODES"), lsf_hosts,
                   variables.has("PE_HOSTFILE") ? count("NHOSTS") : 1});
}

// A container or a wrapper script may let only some of a launcher's variables through.
std::optional<std::string> find_stray_variable(const Variables& variables) {
  // Each variable, with the value that it has in a job of one rank.
  std::vector<std::pair<const char*, int>> of_one_rank{
      {"LOCAL_RANK", 0}, {"LOCAL_WORLD_SIZE", 1}, {"GROUP_RANK", 0}, {"NODE_RANK", 0}};
  for (const Launcher& row : launchers) {
    of_one_rank.insert(of_one_rank.end(),
                       {{row.rank, 0}, {row.local_rank, 0}, {row.local_size, 1}});
  }
  for (const auto& [name, value] : of_one_rank) {
    if (variables.integer(name) > value) return name;
  }
  return std::nullopt;
}

Launch read_without_launcher(const Variables& variables, const std::optional<Launch>& nodes) {
  Launch launch;
  launch.reason = "no launcher's variables are set";
  launch.local_rank = 0;
  launch.local_size = 1;
  read_master(variables, launch);
  if (variables.has("WORLD_SIZE")) return launch;

  const std::int64_t allocated = count_allocated_nodes(variables);
  if (const auto stray = find_stray_variable(variables)) {
    launch.single_node_warning =
        variables.phrase(*stray) +
        ", but no variable gives this process a place in a job, so it runs apart from any others; "
        "set RANK and WORLD_SIZE, or nnodes and node_rank";
  } else if (allocated > 1) {
    launch.single_node_warning = fmt::format(
        "the scheduler has set {} nodes aside, but this job runs on one; start it on all of them, "
        "with srun, mpirun or the like",
        allocated);
  } else if (nodes) {
    launch.single_node_warning = nodes->single_node_warning;
  }

  const bool is_slurm = variables.has("SLURM_JOB_ID") || variables.has("SLURM_NTASKS");
  if (is_slurm) launch.reason = "Slurm's variables are set, but this is not a task of srun";
  const std::int64_t tasks = std::max(variables.integer("SLURM_NTASKS").value_or(1), allocated);
  if (is_slurm && tasks > 1) {
    launch.warnings.push_back(fmt::format(
        "this Slurm job has room for {} tasks, but the program was not started by srun and "
        "runs as one rank; put srun before the command",
        tasks));
  } else if (launch.single_node_warning) {
    launch.warnings.push_back(*launch.single_node_warning);
  } else if (variables.has("PET_NPROC_PER_NODE") && variables.integer("PET_NPROC_PER_NODE") != 1 &&
             !nodes) {
    launch.warnings.push_back(
        variables.phrase("PET_NPROC_PER_NODE") +
        ", but this runs as one rank; put `cohort run --` before the command");
  }
  return launch;
}

// Variables do not show which of two launchers started the other, so the table's order may be
// wrong. If the winner makes a job of one rank while another launcher has several, prefer that
// other launcher or warn of it.
Launch recheck_job_of_one(const Variables& variables, Launch launch) {
  if (launch.world_size > 1 || launch.join_error || launch.launcher == "cohort" ||
      launch.launcher == "env") {
    return launch;
  }
  for (const Launcher& other : launchers) {
    if (!has_started_us(other, variables, Launcher::Starts::ranks)) continue;
    const auto size = variables.integer(other.size);
    if (!(size > 1 || variables.integer(other.rank) > 0 || variables.integer(other.local_size) > 1))
      continue;
    // A step of one task is most often a shell, from which the other launcher was started.
    if (launch.launcher == "slurm") return read_unless_overruled(variables, other);
    launch.warnings.push_back(fmt::format(
        "{} made this process a job of one, so it runs apart from the others that {} started ({})",
        launch.launcher, other.name, variables.phrase(size > 1 ? other.size : other.rank)));
    break;
  }
  return launch;
}

Launch read_innermost(const Environment& environment, const std::optional<Launch>& nodes) {
  const Variables variables(environment);
  if (torchrun_launcher.applies(variables)) {
    return recheck_job_of_one(variables, read_torchrun_or_cohort(environment));
  }
  if (const Launcher* launcher = find_launcher(variables, Launcher::Starts::ranks)) {
    return recheck_job_of_one(variables, read_unless_overruled(variables, *launcher));
  }
  // Reading fails if only one of the two is set, so ignore one that describes a lone process
  // anyway.
  if (has_rank_and_size(variables) || variables.get("RANK").value_or("0") != "0" ||
      variables.get("WORLD_SIZE").value_or("1") != "1") {
    return plain_launcher.read(variables);
  }
  if (nodes && (nodes->world_size > 1 || nodes->join_error) && !variables.has("WORLD_SIZE"))
    return *nodes;
  return read_without_launcher(variables, nodes);
}

}  // namespace

std::optional<Launch> detect_nodes(const Environment& environment) {
  const Variables variables(environment);
  const Launcher* service = find_launcher(variables, Launcher::Starts::nodes);
  if (service == nullptr) return std::nullopt;
  try {
    return service->read(variables);
  } catch (const Error&) {
    // It is no error yet, since the user's own settings may still give the process a rank.
    Launch launch;
    launch.launcher = service->name;
    launch.reason = fmt::format("{} is set", service->marker);
    launch.join_error = text_of(std::current_exception());
    launch.knows_size = false;
    read_master(variables, launch);
    return launch;
  }
}

Launch detect_launch(const Environment& environment) {
  const std::optional<Launch> nodes = detect_nodes(environment);
  Launch launch = read_innermost(environment, nodes);
  launch.is_in_cluster =
      lookup(environment, "KUBERNETES_SERVICE_HOST") || (nodes && nodes->world_size > 1);
  // Without a launcher or a size, MPI may yet reveal ranks on other nodes.
  if (launch.launcher != "none" && launch.knows_size) {
    launch.one_node =
        launch.world_size == 1 || launch.local_size == launch.world_size || launch.nnodes == 1;
  }
  return launch;
}

Launch current_launch() {
  const Environment environment = current_environment();
  Launch launch = detect_launch(environment);
  const Variables variables(environment);
  const Launcher* overruled = find_launcher(variables, Launcher::Starts::ranks);
  if (launch.launcher != "env" || overruled == nullptr || launch.world_size == 1) return launch;
  if (overruled->read(variables).world_size == 1) return launch;
  // RANK and WORLD_SIZE have overruled a launcher. But if the launcher's own process had the same
  // values, all of its tasks have inherited them, and they are wrong.
  for (pid_t pid = ::getppid(); pid > 1; pid = parent_of(pid)) {
    const Environment earlier = environment_of(pid);
    if (lookup(earlier, overruled->rank)) continue;
    if (lookup(earlier, "RANK") != variables.get("RANK") ||
        lookup(earlier, "WORLD_SIZE") != variables.get("WORLD_SIZE")) {
      break;
    }
    refuse_leftovers(launch.reason);
  }
  return launch;
}

NodeRange parse_node_range(std::string_view source, std::string_view text) {
  const std::size_t colon = text.find(':');
  const int least = parse_bounded(source, cleaned(text.substr(0, colon)), 1, rank_limit);
  if (colon == text.npos) return {least, least};
  return {least, parse_bounded(fmt::format("the upper bound in {}", source),
                               cleaned(text.substr(colon + 1)), least, rank_limit)};
}

Environment worker_environment(const NodePlan& plan, int local_rank, const Environment& outer) {
  const std::string rank = std::to_string(plan.first_rank() + local_rank);
  const std::string size = std::to_string(plan.world_size());
  const std::string run = plan.job_id.empty() ? "none" : plan.job_id;
  const Variables variables(outer);
  std::vector<std::string> outer_launchers;
  for (const Launcher& launcher : launchers) {
    if (launcher.applies(variables)) outer_launchers.push_back(launcher.fingerprint(variables));
  }
  Environment environment{
      {"RANK", rank},
      {"WORLD_SIZE", size},
      {"LOCAL_RANK", std::to_string(local_rank)},
      {"LOCAL_WORLD_SIZE", std::to_string(plan.nproc_per_node)},
      {"GROUP_RANK", std::to_string(plan.node_rank)},
      {"GROUP_WORLD_SIZE", std::to_string(plan.nnodes)},
      {"ROLE_NAME", "default"},
      {"ROLE_RANK", rank},
      {"ROLE_WORLD_SIZE", size},
      {"TORCHELASTIC_RUN_ID", run},
      {"TORCHELASTIC_RESTART_COUNT", std::to_string(plan.restart_count)},
      {"TORCHELASTIC_USE_AGENT_STORE", "False"},
      {run_id_variable, run},
      {outer_launchers_variable, join(outer_launchers, ",")},
  };
  if (const std::string elastic = plan.elastic.text();
      !elastic.empty() || outer.contains(elastic_variable))
    environment[elastic_variable] = elastic;
  if (!plan.master_addr.empty()) environment["MASTER_ADDR"] = plan.master_addr;
  if (plan.master_port != 0) environment["MASTER_PORT"] = std::to_string(plan.master_port);
  return environment;
}

}  // namespace cohort::detail
