// What the launcher's variables say about this process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "os/environment.hpp"
#include "os/socket.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// torchrun's, and so what users open in their firewalls.
inline constexpr int default_master_port = 29500;

struct Launch {
  /// "none", "cohort", or the name of a row in launchers.cpp.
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
  /// Why a process that belongs to a larger job has no place in it. It must not run alone.
  std::optional<std::string> obstacle;
  /// If not, there is an obstacle that only MPI can remove, and `world_size` is a lower bound.
  bool knows_size = true;
  /// Whether the variables name a server of the launcher's that an MPI could ask.
  bool has_pmi_server = false;
  /// Whether the launcher started one process on each node, which `rank` and `world_size` count.
  bool is_per_node = false;
  /// Without a launcher: a warning for any job that stays on this node, if there may be other
  /// nodes.
  std::optional<std::string> sign_of_wider_job;

  std::optional<int> nnodes;
  /// Whether the launcher says that all of its processes are on this node.
  bool one_node = false;
  /// Whether the user asked for `master_port`. If so, rank 0 listens there or nowhere.
  bool port_is_chosen = false;
  /// What is wrong with the variable that should give the address, or the port. It is an error only
  /// in a job that needs it.
  std::optional<std::string> bad_master_addr;
  std::optional<std::string> bad_master_port;
  /// For messages: " (mpirun -x MASTER_ADDR=HOST)", or nothing.
  std::string how_to_pass_master;
  /// Whether the process is in a pod or on a node of a cloud's job, so that other machines may come
  /// to a master that it knows as localhost.
  bool has_neighbours = false;
  /// Whether torchrun's agent serves its store on `master_port`.
  bool agent_holds_port = false;
  std::optional<Endpoint> horovod_store;
  /// The path of a file:// init_method.
  std::optional<std::string> meeting_file;
};

/// A pure function of the map. The innermost launcher wins. Throws an `Error` that names a bad
/// variable.
Launch detect_launch(const Environment& environment);

/// The same for this process. It also looks at its ancestors, which show whether plain variables
/// were left over from before the launcher.
Launch current_launch();

/// What a service that starts one process on each node says, whatever runs inside that process.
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

/// For a job that is to meet at the master: throws an `Error` if its address or port is bad.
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
  /// Where nodes differ in their counts: the ranks of all nodes before this one, and after it.
  std::optional<std::pair<int, int>> other_ranks{};

  [[nodiscard]] int first_rank() const {
    return other_ranks ? other_ranks->first : node_rank * nproc_per_node;
  }
  [[nodiscard]] int world_size() const {
    return other_ranks ? first_rank() + nproc_per_node + other_ranks->second
                       : nnodes * nproc_per_node;
  }
};

/// The variables for one of the plan's workers: torchrun's, and those by which `detect_launch`
/// recognises the launcher `cohort`, whatever outer launcher's variables lie beneath them.
Environment worker_environment(const NodePlan& plan, int local_rank,
                               const Environment& outer = current_environment());

}  // namespace cohort::detail
