// The variables by which a scheduler or a launcher describes the job that this process is part of.
// The MPI launcher of a spawn must not see them, since it is to start a new job on this node.
#pragma once

#include <string_view>

namespace cohort::detail {

/// Whether a variable is a batch scheduler's. Workers keep these, for the application's use.
bool is_scheduler_variable(std::string_view name);

/// Whether a variable tells an MPI launcher where and how to start ranks, or an MPI library how to
/// reach its launcher.
bool is_mpi_job_variable(std::string_view name);

}  // namespace cohort::detail
