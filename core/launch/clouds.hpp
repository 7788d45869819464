// What the table of launchers needs, beyond its columns, of the services that start one process on
// each node. Each function sets `world_size` to the number of nodes and `rank` to this node's, with
// the master as node 0, or throws an `Error` that names a bad variable.
#pragma once

#include "launch/launch.hpp"
#include "launch/variables.hpp"

namespace cohort::detail {

/// It also makes a pod that is meant for one process a rank, and refuses one that is meant for
/// more.
void complete_kubeflow(const Variables& variables, Launch& launch);

void complete_sagemaker(const Variables& variables, Launch& launch);

/// The main node is not told its own address.
void complete_aws_batch(const Variables& variables, Launch& launch);

void complete_skypilot(const Variables& variables, Launch& launch);

/// Whether CLUSTER_SPEC is some other program's variable.
bool lacks_a_cluster(const Variables& variables);
void complete_vertex(const Variables& variables, Launch& launch);

}  // namespace cohort::detail
