// The variables by which a scheduler or a launcher describes the job that this process is part of.
// A spawn's mpiexec must start a job of its own on this node, and would act on them.
#pragma once

#include <string_view>

namespace cohort::detail {

/// Whether a variable is a batch scheduler's. The application may want those too.
bool is_scheduler_variable(std::string_view name);

/// Whether it tells an MPI launcher where and how to start ranks, or an MPI library how to reach
/// its launcher.
bool is_mpi_job_variable(std::string_view name);

}  // namespace cohort::detail
