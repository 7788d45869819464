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

// Set by `worker_environment`. The first equals TORCHELASTIC_RUN_ID until a torchrun inside
// replaces that. The second lists the fingerprints of the launchers that were there already.
constexpr const char* own_mark = "COHORT_RUN_ID";
constexpr const char* outer_mark = "COHORT_RUN_INSIDE";

// Whether the launcher's variables are set, and were not there before cohort started this process.
bool is_new(const Launcher& launcher, const Variables& variables, Launcher::Starts kind) {
  return launcher.starts == kind && launcher.applies(variables) &&
         variables.text(outer_mark).find(launcher.fingerprint(variables)) == std::string::npos;
}

// The innermost of its kind.
const Launcher* find_launcher(const Variables& variables, Launcher::Starts kind) {
  for (const Launcher& launcher : launchers()) {
    if (is_new(launcher, variables, kind)) return &launcher;
  }
  return nullptr;
}

Launch read_torchrun_or_cohort(const Environment& environment) {
  const Variables variables(environment);
  const bool is_own = variables.text(own_mark) == variables.text("TORCHELASTIC_RUN_ID");
  const Launcher* inner = is_own ? find_launcher(variables, Launcher::Starts::ranks) : nullptr;
  if (inner == nullptr) {
    Launch launch = torchrun_launcher().read(variables);
    if (is_own) launch.launcher = "cohort";
    launch.reason = fmt::format("{} is set", is_own ? own_mark : "TORCHELASTIC_RUN_ID");
    launch.port_is_chosen = false;
    return launch;
  }
  // A launcher that a worker has started inherits a place and a master that are not its own.
  Environment rest = environment;
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "RANK"}) rest.erase(name);
  if (variables.get("WORLD_SIZE") == variables.get("ROLE_WORLD_SIZE")) rest.erase("WORLD_SIZE");
  return inner->read(Variables(rest));
}

bool has_plain_pair(const Variables& variables) {
  return variables.has("RANK") && variables.has("WORLD_SIZE");
}

std::string describe_conflict(const Variables& variables, const Launcher& launcher,
                              const Launch& launch) {
  return fmt::format("{} and {}, but {} ({}) made this rank {}{}", variables.phrase("RANK"),
                     variables.phrase("WORLD_SIZE"), launch.launcher, launcher.rank, launch.rank,
                     launch.knows_size ? fmt::format(" of {}", launch.world_size) : "");
}

[[noreturn]] void refuse_leftovers(const std::string& conflict) {
  throw Error(conflict + "; RANK and WORLD_SIZE are left over from outside the job, so unset them");
}

// Either a script copied the launcher's numbers, or they are left from outside, or each task
// started workers of its own. Only the last makes the world larger.
Launch weigh_plain_variables(const Variables& variables, const Launcher& launcher) {
  Launch launch = launcher.read(variables);
  if (!has_plain_pair(variables)) return launch;
  const std::string conflict = describe_conflict(variables, launcher, launch);
  const auto size = variables.integer("WORLD_SIZE");
  if (launch.knows_size && !(size > launch.world_size)) {
    if (size != launch.world_size || variables.integer("RANK") != launch.rank) {
      launch.warnings.push_back(conflict + ", which wins");
    }
    return launch;
  }

  Launch plain = plain_launcher().read(variables);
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
  std::vector<std::pair<const char*, int>> of_one_rank{
      {"LOCAL_RANK", 0}, {"LOCAL_WORLD_SIZE", 1}, {"GROUP_RANK", 0}, {"NODE_RANK", 0}};
  for (const Launcher& row : launchers()) {
    of_one_rank.insert(of_one_rank.end(),
                       {{row.rank, 0}, {row.local_rank, 0}, {row.local_size, 1}});
  }
  for (const auto& [name, value] : of_one_rank) {
    if (variables.integer(name) > value) return name;
  }
  return std::nullopt;
}

Launch read_none(const Variables& variables, const std::optional<Launch>& nodes) {
  Launch launch;
  launch.reason = "no launcher's variables are set";
  launch.local_rank = 0;
  launch.local_size = 1;
  read_master(variables, launch);
  if (variables.has("WORLD_SIZE")) return launch;

  const std::int64_t allocated = count_allocated_nodes(variables);
  if (const auto stray = find_stray_variable(variables)) {
    launch.sign_of_wider_job =
        variables.phrase(*stray) +
        ", but no variable gives this process a place in a job, so it runs apart from any others; "
        "set RANK and WORLD_SIZE, or nnodes and node_rank";
  } else if (allocated > 1) {
    launch.sign_of_wider_job = fmt::format(
        "the scheduler has set {} nodes aside, but this job runs on one; start it on all of them, "
        "with srun, mpirun or the like",
        allocated);
  } else if (nodes) {
    launch.sign_of_wider_job = nodes->sign_of_wider_job;
  }

  const bool is_slurm = variables.has("SLURM_JOB_ID") || variables.has("SLURM_NTASKS");
  if (is_slurm) launch.reason = "Slurm's variables are set, but this is not a task of srun";
  const std::int64_t tasks = std::max(variables.integer("SLURM_NTASKS").value_or(1), allocated);
  if (is_slurm && tasks > 1) {
    launch.warnings.push_back(fmt::format(
        "this Slurm job has room for {} tasks, but the program was not started by srun and "
        "runs as one rank; put srun before the command",
        tasks));
  } else if (launch.sign_of_wider_job) {
    launch.warnings.push_back(*launch.sign_of_wider_job);
  } else if (variables.has("PET_NPROC_PER_NODE") && variables.integer("PET_NPROC_PER_NODE") != 1 &&
             !nodes) {
    launch.warnings.push_back(
        variables.phrase("PET_NPROC_PER_NODE") +
        ", but this runs as one rank; put `cohort run --` before the command");
  }
  return launch;
}

// Variables do not show which of two launchers started the other, so the table's order may be
// wrong. That matters most where it makes a job of one.
Launch look_past_job_of_one(const Variables& variables, Launch launch) {
  if (launch.world_size > 1 || launch.obstacle || launch.launcher == "cohort" ||
      launch.launcher == "env") {
    return launch;
  }
  for (const Launcher& other : launchers()) {
    if (!is_new(other, variables, Launcher::Starts::ranks)) continue;
    const auto size = variables.integer(other.size);
    if (!(size > 1 || variables.integer(other.rank) > 0 || variables.integer(other.local_size) > 1))
      continue;
    // A step of one task is most often a shell, from which the other launcher was started.
    if (launch.launcher == "slurm") return weigh_plain_variables(variables, other);
    launch.warnings.push_back(fmt::format(
        "{} made this process a job of one, so it runs apart from the others that {} started ({})",
        launch.launcher, other.name, variables.phrase(size > 1 ? other.size : other.rank)));
    break;
  }
  return launch;
}

Launch read_innermost(const Environment& environment, const std::optional<Launch>& nodes) {
  const Variables variables(environment);
  if (torchrun_launcher().applies(variables)) {
    return look_past_job_of_one(variables, read_torchrun_or_cohort(environment));
  }
  if (const Launcher* launcher = find_launcher(variables, Launcher::Starts::ranks)) {
    return look_past_job_of_one(variables, weigh_plain_variables(variables, *launcher));
  }
  // Half of the pair is an error, unless it describes a lone process anyway.
  if (has_plain_pair(variables) || variables.get("RANK").value_or("0") != "0" ||
      variables.get("WORLD_SIZE").value_or("1") != "1") {
    return plain_launcher().read(variables);
  }
  if (nodes && (nodes->world_size > 1 || nodes->obstacle) && !variables.has("WORLD_SIZE"))
    return *nodes;
  return read_none(variables, nodes);
}

}  // namespace

std::optional<Launch> detect_nodes(const Environment& environment) {
  const Variables variables(environment);
  const Launcher* service = find_launcher(variables, Launcher::Starts::nodes);
  if (service == nullptr) return std::nullopt;
  try {
    return service->read(variables);
  } catch (const Error&) {
    // The user's own settings may still place the process.
    Launch launch;
    launch.launcher = service->name;
    launch.reason = fmt::format("{} is set", service->sign);
    launch.obstacle = text_of(std::current_exception());
    launch.knows_size = false;
    read_master(variables, launch);
    return launch;
  }
}

Launch detect_launch(const Environment& environment) {
  const std::optional<Launch> nodes = detect_nodes(environment);
  Launch launch = read_innermost(environment, nodes);
  launch.has_neighbours =
      lookup(environment, "KUBERNETES_SERVICE_HOST") || (nodes && nodes->world_size > 1);
  // MPI may know of a world that no variable here tells of.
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
  // If the launcher's own process had this pair, then so have all of its tasks.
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
  std::vector<std::string> around;
  for (const Launcher& launcher : launchers()) {
    if (launcher.applies(variables)) around.push_back(launcher.fingerprint(variables));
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
      {own_mark, run},
      {outer_mark, join(around, ",")},
  };
  if (!plan.master_addr.empty()) environment["MASTER_ADDR"] = plan.master_addr;
  if (plan.master_port != 0) environment["MASTER_PORT"] = std::to_string(plan.master_port);
  return environment;
}

}  // namespace cohort::detail
