#include "launch/launch.hpp"

#include <fmt/format.h>

#include <array>
#include <numeric>

#include "cohort/error.hpp"
#include "launch/hostlist.hpp"
#include "util/text.hpp"

namespace cohort::detail {
namespace {

// Set by `worker_environment`. The first equals TORCHELASTIC_RUN_ID until a torchrun inside
// replaces that. The second lists the fingerprints of the launchers that were there already.
constexpr const char* own_mark = "COHORT_RUN_ID";
constexpr const char* outer_mark = "COHORT_RUN_INSIDE";

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  [[nodiscard]] bool has(const char* name) const { return get(name).has_value(); }
  [[nodiscard]] std::optional<std::string> get(const char* name) const {
    return lookup(environment_, name);
  }
  [[nodiscard]] std::string text(const char* name) const { return get(name).value_or(""); }

  [[nodiscard]] std::optional<int> number(const char* name, int lowest, int highest) const {
    const auto value = get(name);
    if (!value) return std::nullopt;
    return parse_bounded(name, *value, lowest, highest);
  }

 private:
  const Environment& environment_;
};

// What a launcher calls the four numbers.
struct Names {
  const char* rank;
  const char* world_size;
  const char* local_rank;
  const char* local_size;
};

constexpr Names torch_names{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};

Launch read_ranks(const Variables& variables, const char* launcher, const Names& names) {
  for (const auto& [missing, other] :
       {std::pair(names.rank, names.world_size), std::pair(names.world_size, names.rank)}) {
    if (variables.has(missing)) continue;
    throw Error(fmt::format("{} is not set, and {} is {}; set both or neither", missing, other,
                            quote(variables.text(other))));
  }
  Launch launch;
  launch.launcher = launcher;
  launch.reason = fmt::format("{} and {} are set", names.rank, names.world_size);
  launch.world_size = *variables.number(names.world_size, 1, rank_limit);
  launch.rank = *variables.number(names.rank, 0, rank_limit - 1);
  if (launch.rank >= launch.world_size) {
    throw Error(fmt::format("{} is {}, but must be below {}, which is {}", names.rank, launch.rank,
                            names.world_size, launch.world_size));
  }
  launch.local_size = variables.number(names.local_size, 1, launch.world_size);
  launch.local_rank =
      variables.number(names.local_rank, 0, launch.local_size.value_or(launch.world_size) - 1);
  return launch;
}

// A port of the job's own, below those that the kernel hands out and below torchrun's. The steps of
// one job get different ones.
int derived_port(std::string_view job, std::uint64_t step) {
  constexpr int first = 15000;
  constexpr int count = 14000;
  return first + static_cast<int>((stable_hash(job) % count + step % count) % count);
}

// MASTER_ADDR and MASTER_PORT where they come from the user, and not from the launcher.
void read_users_master(const Variables& variables, Launch& launch) {
  if (const auto address = variables.get("MASTER_ADDR")) launch.master_addr = address;
  if (const auto port = variables.number("MASTER_PORT", 1, 65535)) {
    launch.master_port = port;
    launch.port_is_chosen = true;
  }
}

Launch read_torchrun(const Variables& variables) {
  const std::string run = variables.text("TORCHELASTIC_RUN_ID");
  const bool own = variables.text(own_mark) == run;
  Launch launch = read_ranks(variables, own ? "cohort" : "torchrun", torch_names);
  launch.reason = fmt::format("{} is set", own ? own_mark : "TORCHELASTIC_RUN_ID");
  launch.nnodes = variables.number("GROUP_WORLD_SIZE", 1, launch.world_size);
  launch.node_rank = variables.number("GROUP_RANK", 0, launch.nnodes.value_or(rank_limit) - 1);
  launch.master_addr = variables.get("MASTER_ADDR");
  launch.master_port = variables.number("MASTER_PORT", 1, 65535);
  launch.agent_holds_port = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // Static jobs all have the id "none". Each agent counts restarts for itself, and may spell the
  // master's address in its own way, so neither of those can be part of the id.
  launch.job_id = fmt::format("{}:{}", run, launch.master_port.value_or(0));
  return launch;
}

Launch read_horovod(const Variables& variables) {
  Launch launch =
      read_ranks(variables, "horovod",
                 {"HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"});
  const auto host = variables.get("HOROVOD_GLOO_RENDEZVOUS_ADDR");
  const auto port = variables.number("HOROVOD_GLOO_RENDEZVOUS_PORT", 1, 65535);
  if (host && port) {
    launch.horovod_store = Endpoint{*host, *port};
    launch.job_id = launch.horovod_store->text();
  }
  read_users_master(variables, launch);
  return launch;
}

Launch read_openmpi(const Variables& variables) {
  Launch launch = read_ranks(variables, "openmpi",
                             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  launch.starts_mpi = true;
  // Open MPI 4's namespace has 16 bits to tell jobs apart; its transport key is random.
  launch.job_id =
      variables.text("PMIX_NAMESPACE") + variables.text("OMPI_MCA_orte_precondition_transports");
  if (variables.has("MASTER_ADDR") && !launch.job_id.empty()) {
    launch.master_port = derived_port(launch.job_id, 0);
  }
  read_users_master(variables, launch);
  return launch;
}

Launch read_mpich(const Variables& variables) {
  if (!variables.has("PMI_SIZE") && variables.has("PMI_PORT")) {
    throw Error(
        "PMI_PORT is set and PMI_SIZE is not, so the job's size is unknown; "
        "run mpiexec without -pmi-port");
  }
  Launch launch = read_ranks(variables, "mpich",
                             {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  launch.starts_mpi = true;
  read_users_master(variables, launch);
  return launch;
}

void read_slurm_layout(const Variables& variables, Launch& launch) {
  constexpr const char* name = "SLURM_STEP_TASKS_PER_NODE";
  launch.nnodes = variables.number("SLURM_STEP_NUM_NODES", 1, rank_limit);
  launch.node_rank = variables.number("SLURM_NODEID", 0, rank_limit - 1);
  if (!variables.has(name)) return;
  const std::vector<int> counts = expand_counts(name, variables.text(name));
  const std::int64_t total = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
  if (total != launch.world_size) {
    // In a heterogeneous step the counts may be those of one component.
    launch.nnodes.reset();
    if (variables.has("SLURM_HET_SIZE")) return;
    throw Error(fmt::format("{} is {}, which makes {} tasks, but SLURM_STEP_NUM_TASKS is {}", name,
                            quote(variables.text(name)), total, launch.world_size));
  }
  launch.nnodes = static_cast<int>(counts.size());
  launch.node_rank = variables.number("SLURM_NODEID", 0, *launch.nnodes - 1);
  if (!launch.node_rank) {
    // Slurm's default is to fill one node after another.
    int node = 0;
    for (int before = 0; before + counts[node] <= launch.rank; ++node) before += counts[node];
    launch.node_rank = node;
  }
  launch.local_size = counts[*launch.node_rank];
  if (launch.local_rank.value_or(0) >= *launch.local_size) {
    throw Error(fmt::format("SLURM_LOCALID is {}, but {} gives node {} only {} tasks",
                            launch.local_rank.value_or(0), name, *launch.node_rank,
                            *launch.local_size));
  }
}

Launch read_slurm(const Variables& variables) {
  const char* size =
      variables.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  Launch launch = read_ranks(variables, "slurm", {"SLURM_PROCID", size, "SLURM_LOCALID", ""});
  read_slurm_layout(variables, launch);
  launch.starts_mpi = variables.has("PMIX_RANK") || variables.has("PMI_RANK");

  // The job's own node list may start with a node that is not in this step.
  const auto hosts = expand_hostlist("SLURM_STEP_NODELIST", variables.text("SLURM_STEP_NODELIST"));
  // With srun -m arbitrary, rank 0 may be on any of them, and no variable tells the others which.
  if (!hosts.empty() && !variables.text("SLURM_DISTRIBUTION").starts_with("arbitrary")) {
    launch.master_addr = hosts.front();
  }
  const std::string job = variables.text("SLURM_JOB_ID");
  const std::string step = variables.text("SLURM_STEP_ID");
  launch.job_id = fmt::format("{}.{}", job, step);
  launch.master_port = derived_port(job, parse_integer(step).value_or(0));
  read_users_master(variables, launch);
  if (variables.has("SLURM_PTY_PORT") && launch.world_size > 1) {
    launch.warnings.push_back(fmt::format(
        "this is one of {} tasks of srun --pty, and waits for the others; if it was started from "
        "that step's shell, start it with srun --overlap",
        launch.world_size));
  }
  return launch;
}

Launch read_plain(const Variables& variables) {
  Launch launch = read_ranks(variables, "env", torch_names);
  launch.node_rank = variables.number("GROUP_RANK", 0, rank_limit - 1);
  read_users_master(variables, launch);
  const auto per_pod = parse_integer(variables.text("PET_NPROC_PER_NODE"));
  if (!launch.local_rank && per_pod.value_or(1) > 1) {
    launch.warnings.push_back(fmt::format(
        "WORLD_SIZE counts {} processes in each pod (PET_NPROC_PER_NODE), but nothing has started "
        "them; put `cohort run --` before the command",
        *per_pod));
  }
  return launch;
}

Launch read_none(const Variables& variables) {
  Launch launch;
  launch.reason = "no launcher's variables are set";
  launch.local_rank = 0;
  launch.local_size = 1;
  read_users_master(variables, launch);
  if (variables.has("SLURM_JOB_ID") || variables.has("SLURM_NTASKS")) {
    launch.reason = "Slurm's variables are set, but this is not a task of srun";
    const auto tasks = std::max(parse_integer(variables.text("SLURM_NTASKS")).value_or(1),
                                parse_integer(variables.text("SLURM_JOB_NUM_NODES")).value_or(1));
    if (tasks > 1) {
      launch.warnings.push_back(fmt::format(
          "this Slurm job has room for {} tasks, but the program was not started by srun and "
          "runs as one rank; put srun before the command",
          tasks));
    }
  }
  return launch;
}

bool is_horovod(const Variables& variables) {
  return variables.has("HOROVOD_RANK") || variables.has("HOROVOD_SIZE");
}

bool is_openmpi(const Variables& variables) {
  return variables.has("OMPI_COMM_WORLD_RANK") || variables.has("OMPI_COMM_WORLD_SIZE");
}

// A batch script and salloc's shell have SLURM_PROCID and SLURM_NTASKS too, yet are one process.
bool is_slurm(const Variables& variables) {
  constexpr std::string_view interactive_step = "4294967290";
  return (variables.has("SLURM_STEP_NUM_TASKS") || variables.has("SLURM_STEP_TASKS_PER_NODE")) &&
         variables.text("SLURM_STEP_ID") != interactive_step;
}

// srun --mpi=pmi2 sets PMI_RANK and PMI_SIZE as well, but not Hydra's local rank.
bool is_mpich(const Variables& variables) {
  if (variables.has("MPI_LOCALRANKID")) {
    return variables.has("PMI_RANK") || variables.has("PMI_SIZE") || variables.has("PMI_PORT");
  }
  return variables.has("PMI_SIZE") && !is_slurm(variables);
}

struct Launcher {
  bool (*is_present)(const Variables&);
  Launch (*read)(const Variables&);
  /// Variables that tell one of its processes from any other.
  std::array<const char*, 3> identity;

  [[nodiscard]] std::string fingerprint(const Variables& variables) const {
    std::string text;
    for (const char* name : identity) text += fmt::format("{}={};", name, variables.text(name));
    return fmt::format("{:016x}", stable_hash(text));
  }
};

// In the order in which they nest, innermost first. torchrun and cohort run inside all of them.
constexpr std::array cluster_launchers{
    Launcher{
        is_horovod, read_horovod, {"HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT"}},
    Launcher{is_openmpi,
             read_openmpi,
             {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"}},
    Launcher{is_mpich, read_mpich, {"PMI_RANK", "PMI_SIZE", "PMI_FD"}},
    Launcher{is_slurm, read_slurm, {"SLURM_PROCID", "SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

// The innermost of them, leaving out those that were there before cohort started this process.
std::optional<Launch> read_cluster_launcher(const Variables& variables) {
  const std::string outer = variables.text(outer_mark);
  for (const Launcher& launcher : cluster_launchers) {
    if (launcher.is_present(variables) &&
        outer.find(launcher.fingerprint(variables)) == std::string::npos) {
      return launcher.read(variables);
    }
  }
  return std::nullopt;
}

Launch read_innermost(const Environment& environment) {
  const Variables variables(environment);
  if (variables.has("TORCHELASTIC_RUN_ID")) {
    Launch launch = read_torchrun(variables);
    if (launch.launcher != "cohort") return launch;
    // A launcher that a worker has started inherits a master that is not its own.
    Environment rest = environment;
    rest.erase("MASTER_ADDR");
    rest.erase("MASTER_PORT");
    return read_cluster_launcher(Variables(rest)).value_or(launch);
  }

  const bool both = variables.has("RANK") && variables.has("WORLD_SIZE");
  if (auto launch = read_cluster_launcher(variables)) {
    if (!both) return *launch;
    // Either a script copied the launcher's numbers, or they are left from outside, or each task
    // started workers of its own. Only the last makes the world larger.
    const auto size = parse_integer(variables.text("WORLD_SIZE"));
    if (size > launch->world_size) return read_plain(variables);
    if (size != launch->world_size || parse_integer(variables.text("RANK")) != launch->rank) {
      launch->warnings.push_back(
          fmt::format("RANK is {} and WORLD_SIZE is {}, but {} made this rank {} of {}, which wins",
                      quote(variables.text("RANK")), quote(variables.text("WORLD_SIZE")),
                      launch->launcher, launch->rank, launch->world_size));
    }
    return *launch;
  }
  // Half of the pair is an error, unless it describes a lone process anyway.
  if (both || variables.get("RANK").value_or("0") != "0" ||
      variables.get("WORLD_SIZE").value_or("1") != "1") {
    return read_plain(variables);
  }
  return read_none(variables);
}

}  // namespace

Launch detect_launch(const Environment& environment) {
  Launch launch = read_innermost(environment);
  // MPI may know of a world that no variable here tells of.
  if (launch.launcher != "none") {
    launch.one_node =
        launch.world_size == 1 || launch.local_size == launch.world_size || launch.nnodes == 1;
  }
  return launch;
}

Environment worker_environment(const NodePlan& plan, int local_rank, const Environment& outer) {
  const std::string rank = std::to_string((plan.node_rank * plan.nproc_per_node) + local_rank);
  const std::string size = std::to_string(plan.nnodes * plan.nproc_per_node);
  const std::string run = plan.job_id.empty() ? "none" : plan.job_id;
  const Variables variables(outer);
  std::vector<std::string> around;
  for (const Launcher& launcher : cluster_launchers) {
    if (launcher.is_present(variables)) around.push_back(launcher.fingerprint(variables));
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
