// The `complete` functions, for the table in launchers.cpp, of the services that start one process
// on each node. Each sets `world_size` to the number of nodes and `rank` to this node's number,
// with the master as node 0, or throws an `Error` that names a bad variable.
#pragma once

#include "launch/launch.hpp"
#include "launch/variables.hpp"

namespace cohort::detail {

/// A pod that is meant to run one process becomes a rank. One that is meant for more cannot join.
void complete_kubeflow(const Variables& variables, Launch& launch);

void complete_sagemaker(const Variables& variables, Launch& launch);

/// AWS Batch does not tell the main node its own address, so `master_addr` stays unset there.
void complete_aws_batch(const Variables& variables, Launch& launch);

void complete_skypilot(const Variables& variables, Launch& launch);

/// Whether CLUSTER_SPEC is some other program's variable.
bool lacks_a_cluster(const Variables& variables);
void complete_vertex(const Variables& variables, Launch& launch);

}  // namespace cohort::detail
