// Finds out from the environment which launcher started this process, which rank it is, and where
// rank 0 (the master) can be reached.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/elastic_launch.hpp"
#include "os/environment.hpp"
#include "os/socket.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// It is torchrun's default, and so the port that users open in their firewalls.
inline constexpr int default_master_port = 29500;

struct Launch {
  /// "none", "cohort", or the name of a row in launchers.cpp. "env" means that only plain
  /// variables, RANK and WORLD_SIZE, describe the job.
  std::string launcher = "none";
  /// For messages: the variables by which the launcher was recognised.
  std::string reason;
  /// The same on all ranks of this job, and different for the jobs beside it. May be empty.
  std::string job_id;

  int rank = 0;
  int world_size = 1;
  /// If not, `world_size` is a lower bound, and `join_error` is set until MPI has told the size.
  bool knows_size = true;
  /// Whether the application has chosen `rank` and `world_size`, so that MPI may not change them.
  bool is_rank_given = false;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  /// The launcher's number for this node. Ranks that differ in it are on different nodes.
  std::optional<int> node_rank;
  std::optional<int> nnodes;
  /// Whether the launcher says that all of its processes are on this node.
  bool one_node = false;
  /// Whether the launcher started one process on each node, which `rank` and `world_size` count.
  bool is_per_node = false;
  /// Whether the process is in a pod or on a node of a cloud's job, so that other nodes may connect
  /// to a master that it knows as localhost.
  bool is_in_cluster = false;

  /// Whether MPI can start its world from this launcher.
  bool starts_mpi = false;
  /// Whether the variables name a PMI server, which an MPI library could ask for the world's size.
  bool has_pmi_server = false;

  /// As the launcher gives or implies them, unresolved.
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  /// Whether the user asked for `master_port`. If so, rank 0 listens there or nowhere.
  bool port_is_chosen = false;
  /// Whether torchrun's agent serves its store on `master_port`.
  bool agent_holds_port = false;
  std::optional<Endpoint> horovod_store;
  /// The path of a file:// init_method.
  std::optional<std::string> rendezvous_file;
  /// Only from the launcher "cohort".
  ElasticLaunch elastic;

  /// Printed when the process joins its job.
  std::vector<std::string> warnings;
  /// Set if the process belongs to a larger job but has no rank in it, so that it must neither join
  /// nor run alone. It holds the message of that error.
  std::optional<std::string> join_error;
  /// Set if no launcher was found but the variables hint at other nodes: the warning to give if the
  /// job stays on this one.
  std::optional<std::string> single_node_warning;
  /// What is wrong with the variable that should give the address, or the port. It is an error only
  /// in a job that needs it.
  std::optional<std::string> bad_master_addr;
  std::optional<std::string> bad_master_port;
  /// For messages: " (mpirun -x MASTER_ADDR=HOST)", or nothing.
  std::string how_to_pass_master;
};

/// Reads nothing but the map. Where one launcher has started another, the innermost wins. Throws an
/// `Error` that names a bad variable.
Launch detect_launch(const Environment& environment);

/// `detect_launch` for this process. It also looks at the process's ancestors, which show whether
/// RANK and WORLD_SIZE were left over from before the launcher.
Launch current_launch();

/// Reads only the variables of a service that starts one process on each node, such as Kubeflow,
/// even if another launcher runs inside that process.
std::optional<Launch> detect_nodes(const Environment& environment);

/// torchrun's --nnodes: N or MIN:MAX.
struct NodeRange {
  int least = 1;
  int most = 1;
};
NodeRange parse_node_range(std::string_view source, std::string_view text);

/// Applies master_addr, master_port, init_method, nnodes and node_rank to a launch that is about to
/// be joined. With nnodes and no launcher, each node is one rank.
Launch apply_settings(Launch launch, const Settings& settings);

/// For a process whose application knows its rank. Of the launcher's variables it keeps where the
/// process runs, if they describe a job of that size. Throws `Error` for impossible numbers.
Launch launch_with_given_rank(int rank, int world_size);

/// For a job whose ranks connect to the master: throws an `Error` if its address or port is bad.
void check_master(const Launch& launch);

/// One node's share of a job that cohort starts itself, by spawning or by `cohort run`.
struct NodePlan {
  int nproc_per_node = 1;
  int nnodes = 1;
  int node_rank = 0;
  std::string master_addr;
  int master_port = 0;
  std::string job_id;
  int restart_count = 0;
  /// Set if nodes differ in their counts: how many ranks come before this node's, and after them.
  std::optional<std::pair<int, int>> other_ranks{};
  ElasticLaunch elastic{};

  [[nodiscard]] int first_rank() const {
    return other_ranks ? other_ranks->first : node_rank * nproc_per_node;
  }
  [[nodiscard]] int world_size() const {
    return other_ranks ? first_rank() + nproc_per_node + other_ranks->second
                       : nnodes * nproc_per_node;
  }
};

/// The variables for one of the plan's workers: torchrun's, and those by which `detect_launch`
/// recognises the launcher `cohort` though the worker also inherits the variables in `outer`.
Environment worker_environment(const NodePlan& plan, int local_rank,
                               const Environment& outer = current_environment());

}  // namespace cohort::detail
