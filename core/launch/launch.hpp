// What the launcher's variables say about this process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/socket.hpp"
#include "settings/settings.hpp"
#include "util/environment.hpp"

namespace cohort::detail {

/// torchrun's, and so what users open in their firewalls.
inline constexpr int default_master_port = 29500;

struct Launch {
  /// none, cohort, torchrun, env, slurm, openmpi, mpich or horovod.
  std::string launcher = "none";
  /// Which variables decided that.
  std::string reason;
  int rank = 0;
  int world_size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  /// The launcher's number for this node. Ranks that differ in it are on different nodes.
  std::optional<int> node_rank;
  /// As the launcher gives or implies them, unresolved.
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  /// The same on all ranks of this job, and different for the jobs beside it. May be empty.
  std::string job_id;
  /// Whether MPI can start its world from this launcher.
  bool starts_mpi = false;
  std::vector<std::string> warnings;

  std::optional<int> nnodes;
  /// Whether the launcher says that all of its processes are on this node.
  bool one_node = false;
  /// Whether the user asked for `master_port`. If so, rank 0 listens there or nowhere.
  bool port_is_chosen = false;
  /// Whether torchrun's agent serves its store on `master_port`.
  bool agent_holds_port = false;
  std::optional<Endpoint> horovod_store;
  /// The path of a file:// init_method.
  std::optional<std::string> meeting_file;
};

/// A pure function of the map. The innermost launcher wins. Throws an `Error` that names a bad
/// variable.
Launch detect_launch(const Environment& environment);

/// Applies master_addr, master_port, init_method, nnodes and node_rank to a launch that is about to
/// be joined. With nnodes and no launcher, each node is one rank.
Launch apply_settings(Launch launch, const Settings& settings);

/// One node's share of a job that cohort starts itself, by spawning or by `cohort run`.
struct NodePlan {
  int nproc_per_node = 1;
  int nnodes = 1;
  int node_rank = 0;
  std::string master_addr;
  int master_port = 0;
  std::string job_id;
  int restart_count = 0;
};

/// The variables for one of the plan's workers: torchrun's, and those by which `detect_launch`
/// recognises the launcher `cohort`, whatever outer launcher's variables lie beneath them.
Environment worker_environment(const NodePlan& plan, int local_rank,
                               const Environment& outer = current_environment());

}  // namespace cohort::detail
