// Translates cohort's operations into NCCL calls.
#pragma once

#include <nccl.h>

#include "cohort/host.hpp"

namespace cohort::nccl {

/// Whether NCCL has this reduction.
bool has_reduction(DataType type, Op op);

/// Whether `issue` makes exactly one NCCL call for this operation, which then needs no NCCL group.
bool is_one_nccl_call(const Call& call);

/// Where an operation goes.
struct Target {
  ncclComm_t comm;
  cudaStream_t stream;
  int rank;
  int size;
};

/// Makes the NCCL calls of an operation, and throws if one fails. Outside an NCCL group, it returns
/// whether the call is still in progress.
ncclResult_t issue(const Call& call, const Target& target);

/// Inside an NCCL group: exchanges an empty message with the peer, which must do the same.
void connect_both_ways(int peer, const Target& target);

}  // namespace cohort::nccl
