// Reads from Slurm's variables the layout of a step, and the node and port of rank 0.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cohort/error.hpp"
#include "launch/hostlist.hpp"
#include "launch/launchers.hpp"

namespace cohort::detail {
namespace {

constexpr const char* counts_variable = "SLURM_STEP_TASKS_PER_NODE";

std::vector<std::string> hosts_in(const Variables& variables, const std::string& name) {
  return expand_hostlist(name, variables.text(name));
}

// Reads the number of nodes, this node's number and its count of tasks. Returns whether the step's
// counts of tasks are in the order of its node numbers.
bool read_layout(const Variables& variables, Launch& launch, bool is_heterogeneous) {
  launch.nnodes = variables.number("SLURM_STEP_NUM_NODES", 1, rank_limit);
  launch.node_rank = variables.number("SLURM_NODEID", 0, rank_limit - 1);
  const std::size_t here = split(variables.text("SLURM_GTIDS"), ',').size();
  const bool lists_tasks = std::cmp_greater(here, launch.local_rank.value_or(0)) &&
                           std::cmp_less_equal(here, launch.world_size);
  if (lists_tasks) launch.local_size = static_cast<int>(here);
  if (!variables.has(counts_variable)) return true;

  const std::vector<int> counts = expand_counts(counts_variable, variables.text(counts_variable));
  const std::int64_t total = std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
  if (total != launch.world_size) {
    // In a heterogeneous step the counts may be those of one component.
    launch.nnodes.reset();
    if (is_heterogeneous) return false;
    throw Error(fmt::format("{}, which makes {} tasks, but SLURM_STEP_NUM_TASKS is {}",
                            variables.phrase(counts_variable), total, launch.world_size));
  }
  launch.nnodes = static_cast<int>(counts.size());
  launch.node_rank = variables.number("SLURM_NODEID", 0, *launch.nnodes - 1);
  if (!launch.node_rank) {
    // Slurm's default is to fill one node after another.
    int node = 0;
    for (int before = 0; before + counts[node] <= launch.rank; ++node) before += counts[node];
    launch.node_rank = node;
  }
  const int count = counts[*launch.node_rank];
  if (lists_tasks || is_heterogeneous) return launch.local_size == count;
  if (launch.local_rank.value_or(0) >= count) {
    throw Error(fmt::format("SLURM_LOCALID is {}, but {} gives node {} only {} tasks",
                            launch.local_rank.value_or(0), counts_variable, *launch.node_rank,
                            count));
  }
  launch.local_size = count;
  return true;
}

// The nodes of a heterogeneous job's component, of which a step need not use all or any.
std::vector<std::string> component_hosts(const Variables& variables, int component) {
  const std::string name = fmt::format("SLURM_JOB_NODELIST_HET_GROUP_{}", component);
  if (variables.has(name)) return hosts_in(variables, name);
  return hosts_in(variables, fmt::format("SLURM_JOB_NODELIST_PACK_GROUP_{}", component));
}

// Rank 0's node in a heterogeneous job: the first of the components' nodes that is in the step.
std::optional<std::string> first_by_component(const Variables& variables,
                                              std::vector<std::string> step) {
  std::ranges::sort(step);
  for (int component = 0;; ++component) {
    const std::vector<std::string> hosts = component_hosts(variables, component);
    if (hosts.empty()) return std::nullopt;
    for (const std::string& host : hosts) {
      if (std::ranges::binary_search(step, host)) return host;
    }
  }
}

}  // namespace

// A special step, such as salloc's shell, has all of a task's variables but is a single process.
bool is_slurm_shell(const Variables& variables) {
  // The special steps have the highest 32-bit numbers, which Slurm 26.05 prints as negative.
  constexpr std::int64_t first_special = 0xFFFFFFF0;
  const std::int64_t step =
      variables.integer("SLURM_STEP_ID").value_or(variables.integer("SLURM_STEPID").value_or(0));
  return step < 0 || step >= first_special;
}

// A heterogeneous step sorts its node list and counts by name, while its ranks and node numbers
// follow the components. Inside an ordinary allocation no variable describes the components, and
// the only sign is a node whose position in the list differs from its number.
void complete_slurm(const Variables& variables, Launch& launch) {
  // The job's own node list may start with a node that is not in this step.
  const std::vector<std::string> hosts = hosts_in(variables, "SLURM_STEP_NODELIST");
  const auto position = std::ranges::find(hosts, variables.text("SLURMD_NODENAME"));
  const bool is_displaced = position != hosts.end() && variables.has("SLURM_NODEID") &&
                            position - hosts.begin() != variables.integer("SLURM_NODEID");
  const auto by_component = first_by_component(variables, hosts);
  const bool counts_fit = read_layout(
      variables, launch, is_displaced || by_component || variables.has("SLURM_HET_SIZE"));

  // With srun -m arbitrary, rank 0 may be on any node, and no variable tells the others which.
  if (!variables.text("SLURM_DISTRIBUTION").starts_with("arbitrary")) {
    launch.master_addr = by_component;
    if (!by_component && !hosts.empty() && counts_fit && !is_displaced) {
      launch.master_addr = hosts.front();
    }
  }
  launch.master_port =
      derived_port(variables.text("SLURM_JOB_ID"), variables.integer("SLURM_STEP_ID").value_or(0));
  if (variables.has("SLURM_PTY_PORT") && launch.world_size > 1) {
    launch.warnings.push_back(fmt::format(
        "this is one of {} tasks of srun --pty, and waits for the others; if it was started from "
        "that step's shell, start it with srun --overlap",
        launch.world_size));
  }
}

}  // namespace cohort::detail
