// For applications that use MPI themselves. Optional: it includes mpi.h, and cohort.hpp does not.
#pragma once

#include <mpi.h>

#include <string>

#include "cohort/options.hpp"

namespace cohort {

/// Returns `options` with a setting that makes `comm` the world of an `mpi` or `horovod` job. Only
/// the ranks of `comm` then join that job. The caller keeps `comm`: cohort works on a duplicate,
/// and never finalizes an MPI that the application has started. Not collective.
[[nodiscard]] inline Options with_mpi_communicator(MPI_Comm comm, Options options = {}) {
#ifdef MPI_ABI_VERSION
  options.settings["mpi_communicator"] = std::to_string(MPI_Comm_toint(comm));
#else
  options.settings["mpi_communicator"] = std::to_string(MPI_Comm_c2f(comm));
#endif
  return options;
}

}  // namespace cohort
