#include "launch/launchers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cohort/error.hpp"
#include "os/address.hpp"

namespace cohort::detail {
namespace {

using enum Launcher::Starts;
using enum Launcher::Mpi;

void complete_torchrun(const Variables& variables, Launch& launch) {
  read_master(variables, launch);
  launch.agent_holds_port = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // Static jobs all have the id "none". Each agent counts restarts for itself, and may spell the
  // master's address in its own way, so neither of those can be part of the id.
  launch.job_id += fmt::format(":{}", launch.master_port.value_or(0));
  // With --virtual-local-rank every worker has LOCAL_RANK=0 and sees one GPU. A node's ranks are
  // consecutive, so this is right if the nodes are alike. If not, the server corrects it.
  const std::string gpus = variables.text("CUDA_VISIBLE_DEVICES");
  if (launch.local_rank == 0 && launch.local_size && !gpus.empty() && gpus.find(',') == gpus.npos &&
      launch.world_size == launch.nnodes.value_or(1) * std::int64_t{*launch.local_size}) {
    launch.local_rank = launch.rank % *launch.local_size;
  }
}

void complete_plain(const Variables& variables, Launch& launch) {
  const auto per_pod = variables.integer("PET_NPROC_PER_NODE");
  if (launch.local_rank || per_pod.value_or(1) <= 1) return;
  launch.warnings.push_back(fmt::format(
      "WORLD_SIZE counts {} processes in each pod (PET_NPROC_PER_NODE), but nothing has started "
      "them; put `cohort run --` before the command",
      *per_pod));
}

void complete_horovod(const Variables& variables, Launch& launch) {
  const auto host = variables.get("HOROVOD_GLOO_RENDEZVOUS_ADDR");
  const auto port = variables.number("HOROVOD_GLOO_RENDEZVOUS_PORT", 1, 65535);
  if (host && port) launch.horovod_store = Endpoint{*host, *port};
  if (parse_switch(variables.text("HOROVOD_ELASTIC")) != true) return;
  launch.join_error =
      "HOROVOD_ELASTIC is set, and horovodrun's elastic mode renumbers running workers, which "
      "cohort cannot follow; leave out --min-np, --max-np and --host-discovery-script";
}

void complete_openmpi(const Variables& variables, Launch& launch) {
  if (variables.has("MASTER_ADDR") && !launch.job_id.empty()) {
    launch.master_port = derived_port(launch.job_id, 0);
  }
}

// Open MPI gives PMIx's variables to a process that starts it without any launcher.
bool is_mpi_singleton(const Variables& variables) {
  return variables.text("PMIX_RANK") == "0" &&
         (variables.text("OMPI_APP_CTX_NUM_PROCS") == "1" ||
          variables.text("PMIX_NAMESPACE").starts_with("singleton"));
}

std::string advice_to_pass(const Launcher& row, const char* name, const char* value) {
  if (*row.pass_flag == '\0') return "";
  return " (" + fmt::format(fmt::runtime(row.pass_flag), name, value) + ")";
}

void read_ranks(const Launcher& row, const Variables& variables, Launch& launch) {
  // The user can supply the size that a launcher does not give.
  const bool borrows_size =
      *row.size == '\0' && variables.has("WORLD_SIZE") &&
      (!variables.has("RANK") || variables.get("RANK") == variables.get(row.rank));
  const char* size = borrows_size ? "WORLD_SIZE" : row.size;
  launch.knows_size = *size != '\0';
  for (const auto& [missing, other] : {std::pair(row.rank, size), std::pair(size, row.rank)}) {
    if (!launch.knows_size || variables.has(missing)) continue;
    throw Error(fmt::format("{} is not set, and {}; set both or neither", missing,
                            variables.phrase(other)));
  }
  launch.reason = launch.knows_size ? fmt::format("{} and {} are set", row.rank, size)
                                    : fmt::format("{} is set", row.rank);
  const int most = variables.number(size, 1, rank_limit).value_or(rank_limit);
  launch.rank = variables.number(row.rank, 0, rank_limit - 1).value_or(0);
  if (launch.rank >= most) {
    throw Error(fmt::format("{} is {}, but must be below {}, which is {}", row.rank, launch.rank,
                            size, most));
  }
  launch.local_size = variables.number(row.local_size, 1, most);
  launch.local_rank = variables.number(row.local_rank, 0, launch.local_size.value_or(most) - 1);
  launch.nnodes = variables.number(row.nnodes, 1, most);
  launch.node_rank = variables.number(row.node_rank, 0, launch.nnodes.value_or(rank_limit) - 1);
  if (launch.nnodes == 1 && launch.knows_size && !launch.local_size) launch.local_size = most;
  launch.world_size = most;
  if (launch.knows_size) return;
  launch.world_size =
      std::max({launch.rank + 1, launch.local_rank.value_or(0) + 1, launch.local_size.value_or(1)});
  launch.join_error = fmt::format(
      "{}, but the launcher does not say how many ranks there are; set WORLD_SIZE on all ranks{}, "
      "or use the backend \"mpi\", built for the launcher's MPI",
      variables.phrase(row.rank), advice_to_pass(row, "WORLD_SIZE", "N"));
}

// A service's one process on a node is meant to start that node's ranks. It may join as a rank
// itself only if `complete` has said so, by setting `local_size` to 1.
void mark_as_node(const Launcher& row, const Variables& variables, Launch& launch) {
  launch.is_per_node = true;
  launch.nnodes = launch.world_size;
  if (launch.local_size == 1 || launch.join_error) return;
  launch.node_rank = launch.rank;
  launch.local_rank = 0;
  launch.local_size = 1;
  if (launch.world_size == 1) return;
  launch.join_error = fmt::format(
      "{}, so this is node {} of {}, but nothing has started its ranks; put `cohort run --` before "
      "the command. To run alone, set WORLD_SIZE=1",
      variables.phrase(row.marker), launch.rank, launch.world_size);
}

}  // namespace

// docs/support.md has the same table in words.
// clang-format off
constexpr Launcher torchrun_launcher{
    .name = "torchrun", .marker = "TORCHELASTIC_RUN_ID",
    .rank = "RANK", .size = "WORLD_SIZE", .local_rank = "LOCAL_RANK",
    .local_size = "LOCAL_WORLD_SIZE", .node_rank = "GROUP_RANK", .nnodes = "GROUP_WORLD_SIZE",
    .job = "TORCHELASTIC_RUN_ID", .complete = complete_torchrun};

constexpr Launcher plain_launcher{
    .name = "env",
    .rank = "RANK", .size = "WORLD_SIZE", .local_rank = "LOCAL_RANK",
    .local_size = "LOCAL_WORLD_SIZE", .node_rank = "GROUP_RANK", .complete = complete_plain};

constexpr std::array launcher_rows{
    Launcher{.name = "horovod",
             .rank = "HOROVOD_RANK", .size = "HOROVOD_SIZE",
             .local_rank = "HOROVOD_LOCAL_RANK", .local_size = "HOROVOD_LOCAL_SIZE",
             .job = "HOROVOD_GLOO_RENDEZVOUS_ADDR HOROVOD_GLOO_RENDEZVOUS_PORT",
             .complete = complete_horovod},
    // Open MPI 4's namespace has 16 bits to tell jobs apart; its transport key is random.
    Launcher{.name = "openmpi", .mpi = yes,
             .rank = "OMPI_COMM_WORLD_RANK", .size = "OMPI_COMM_WORLD_SIZE",
             .local_rank = "OMPI_COMM_WORLD_LOCAL_RANK", .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
             .job = "PMIX_NAMESPACE OMPI_MCA_orte_precondition_transports",
             .complete = complete_openmpi, .pass_flag = "mpirun -x {0}={1}"},
    Launcher{.name = "prterun", .mpi = yes, .marker = "PRTE_LAUNCHED",
             .except = [](const Variables& variables) { return !variables.has("PMIX_RANK"); },
             .rank = "PMIX_RANK", .job = "PMIX_NAMESPACE", .pass_flag = "prterun -x {0}={1}"},
    // Hydra, the mpiexec of MPICH, Intel MPI and MVAPICH. With -pmi-port it gives no size.
    Launcher{.name = "mpich", .mpi = yes, .marker = "MPI_LOCALRANKID",
             .except = [](const Variables& variables) { return !variables.has("PMI_SIZE"); },
             .rank = "PMI_RANK", .size = "PMI_SIZE",
             .local_rank = "MPI_LOCALRANKID", .local_size = "MPI_LOCALNRANKS",
             .pass_flag = "mpiexec -genv {0} {1}"},
    Launcher{.name = "mvapich", .mpi = yes,
             .rank = "MVP_COMM_WORLD_RANK", .size = "MVP_COMM_WORLD_SIZE",
             .local_rank = "MVP_COMM_WORLD_LOCAL_RANK", .local_size = "MVP_COMM_WORLD_LOCAL_SIZE",
             .nnodes = "MVP_NUM_NODES_IN_JOB", .job = "MPIRUN_ID",
             .pass_flag = "mpirun_rsh ... {0}={1} PROGRAM"},
    Launcher{.name = "mvapich", .mpi = yes,
             .rank = "MV2_COMM_WORLD_RANK", .size = "MV2_COMM_WORLD_SIZE",
             .local_rank = "MV2_COMM_WORLD_LOCAL_RANK", .local_size = "MV2_COMM_WORLD_LOCAL_SIZE",
             .nnodes = "MV2_NUM_NODES_IN_JOB", .job = "MPIRUN_ID",
             .pass_flag = "mpirun_rsh ... {0}={1} PROGRAM"},
    Launcher{.name = "mpich", .mpi = yes,
             .rank = "PMI_ID", .local_rank = "MPI_LOCALRANKID", .local_size = "MPI_LOCALNRANKS",
             .pass_flag = "mpiexec -genv {0} {1}, or mpiexec without -pmi-port"},
    Launcher{.name = "jsrun", .mpi = yes,
             .rank = "JSM_NAMESPACE_RANK", .size = "JSM_NAMESPACE_SIZE",
             .local_rank = "JSM_NAMESPACE_LOCAL_RANK", .local_size = "JSM_NAMESPACE_LOCAL_SIZE",
             .job = "LSB_JOBID PMIX_NAMESPACE", .pass_flag = "jsrun -E {0}={1}"},
    Launcher{.name = "flux", .mpi = by_pmi,
             .rank = "FLUX_TASK_RANK", .size = "FLUX_JOB_SIZE", .local_rank = "FLUX_TASK_LOCAL_ID",
             .nnodes = "FLUX_JOB_NNODES", .job = "FLUX_JOB_ID_PATH FLUX_JOB_ID",
             .pass_flag = "flux run --env={0}={1}"},
    Launcher{.name = "slurm", .mpi = by_pmi, .marker = "SLURM_STEP_NUM_TASKS",
             .except = is_slurm_shell,
             .rank = "SLURM_PROCID", .size = "SLURM_STEP_NUM_TASKS", .local_rank = "SLURM_LOCALID",
             .job = "SLURM_JOB_ID SLURM_STEP_ID", .complete = complete_slurm},
    Launcher{.name = "slurm", .mpi = by_pmi, .marker = "SLURM_STEP_TASKS_PER_NODE",
             .except = is_slurm_shell,
             .rank = "SLURM_PROCID", .size = "SLURM_NTASKS", .local_rank = "SLURM_LOCALID",
             .job = "SLURM_JOB_ID SLURM_STEP_ID", .complete = complete_slurm},

    // The launchers above may set the variables of these too, for the sake of some MPI.
    Launcher{.name = "mpich", .mpi = yes, .marker = "PMI_SIZE",
             .rank = "PMI_RANK", .size = "PMI_SIZE",
             .local_rank = "PMI_LOCAL_RANK", .local_size = "PMI_LOCAL_SIZE", .job = "PALS_APID",
             .pass_flag = "mpiexec -genv {0} {1}"},
    Launcher{.name = "pals", .mpi = yes,
             .rank = "PALS_RANKID",
             .local_rank = "PALS_LOCAL_RANKID", .local_size = "PALS_LOCAL_SIZE",
             .job = "PALS_APID", .pass_flag = "mpiexec --env {0}={1}"},
    Launcher{.name = "aprun", .mpi = yes,
             .rank = "ALPS_APP_PE", .job = "ALPS_APP_ID", .pass_flag = "aprun -e {0}={1}"},
    Launcher{.name = "pmix", .mpi = yes, .except = is_mpi_singleton,
             .rank = "PMIX_RANK", .job = "PMIX_NAMESPACE"},
    Launcher{.name = "pmi", .mpi = yes, .rank = "PMI_RANK"},

    Launcher{.name = "kubeflow", .starts = nodes, .marker = "PET_NNODES",
             .complete = complete_kubeflow},
    Launcher{.name = "sagemaker", .starts = nodes, .marker = "SM_HOSTS",
             .complete = complete_sagemaker},
    Launcher{.name = "aws_batch", .starts = nodes, .marker = "AWS_BATCH_JOB_NUM_NODES",
             .rank = "AWS_BATCH_JOB_NODE_INDEX", .size = "AWS_BATCH_JOB_NUM_NODES",
             .complete = complete_aws_batch},
    Launcher{.name = "skypilot", .starts = nodes, .marker = "SKYPILOT_NUM_NODES",
             .rank = "SKYPILOT_NODE_RANK", .size = "SKYPILOT_NUM_NODES",
             .complete = complete_skypilot},
    Launcher{.name = "vertex", .starts = nodes, .marker = "CLUSTER_SPEC",
             .except = lacks_a_cluster, .complete = complete_vertex},
};
// clang-format on

constexpr std::span<const Launcher> launchers = launcher_rows;

bool Launcher::applies(const Variables& variables) const {
  const bool is_set =
      *marker != '\0' ? variables.has(marker) : variables.has(rank) || variables.has(size);
  return is_set && (except == nullptr || !except(variables));
}

Launch Launcher::read(const Variables& variables) const {
  Launch launch;
  launch.launcher = name;
  launch.reason = fmt::format("{} is set", marker);
  if (*rank != '\0') read_ranks(*this, variables, launch);
  for (const std::string& variable : split(job, ' ')) {
    if (variables.has(variable)) launch.job_id += variables.text(variable) + '/';
  }
  launch.starts_mpi =
      mpi == yes || (mpi == by_pmi && (variables.has("PMIX_RANK") || variables.has("PMI_RANK")));
  launch.has_pmi_server =
      std::ranges::any_of(std::array{"PMI_PORT", "PMI_FD", "PMIX_SERVER_URI2", "PMIX_SERVER_URI4"},
                          [&](const char* variable) { return variables.has(variable); });
  launch.how_to_pass_master = advice_to_pass(*this, "MASTER_ADDR", "HOST");
  if (complete != nullptr) complete(variables, launch);
  if (starts == nodes) mark_as_node(*this, variables, launch);
  read_master(variables, launch);
  return launch;
}

std::string Launcher::fingerprint(const Variables& variables) const {
  std::string text;
  for (const std::string& variable : split(fmt::format("{} {} {}", rank, size, job), ' ')) {
    text += fmt::format("{}={};", variable, variables.text(variable));
  }
  // Hydra gives a job no id, so only the descriptor of its socket tells two jobs apart.
  if (std::string_view(size) == "PMI_SIZE") text += variables.text("PMI_FD");
  return fmt::format("{:016x}", stable_hash(text));
}

void read_master(const Variables& variables, Launch& launch, const char* address,
                 const char* port) {
  std::optional<int> chosen;
  try {
    if (const auto text = variables.get(address)) {
      launch.master_addr = text;
      const HostAndPort master = parse_address(address, *text);
      launch.master_addr = master.host;
      launch.bad_master_addr.reset();
      if (master.port != 0) chosen = master.port;
    }
  } catch (const Error&) {
    launch.bad_master_addr = text_of(std::current_exception());
  }
  try {
    if (variables.text(port).starts_with("tcp://")) {
      if (!chosen && !launch.master_port) {
        throw Error(fmt::format(
            "{}, as Kubernetes sets it for a service, but must be a port; set it to a number, or "
            "set COHORT_MASTER_PORT",
            variables.phrase(port)));
      }
    } else if (const auto number = variables.number(port, 1, 65535)) {
      if (chosen.value_or(*number) != number) {
        throw Error(fmt::format("{}, but {}; give the port once", variables.phrase(address),
                                variables.phrase(port)));
      }
      chosen = number;
    }
  } catch (const Error&) {
    launch.bad_master_port = text_of(std::current_exception());
    return;
  }
  if (!chosen) return;
  launch.master_port = chosen;
  launch.port_is_chosen = true;
  launch.bad_master_port.reset();
}

int derived_port(std::string_view job, std::uint64_t step) {
  constexpr int first = 15000;
  constexpr int count = 14000;
  return first + static_cast<int>((stable_hash(job) % count + step % count) % count);
}

}  // namespace cohort::detail
