// Detects a launcher that belongs to another MPI than the plugin's. An MPI that does not understand
// its launcher reports no error. It starts each process as a singleton, which is a world of one.
#pragma once

namespace cohort::mpi {

/// Reads the launcher's variables, the first time that it is called. Call it before starting MPI,
/// which may set some of them itself.
void read_launcher_variables();

/// Throws `std::runtime_error` if MPI_COMM_WORLD, with `mpi_size` ranks, lacks some that the
/// launcher has started. `announced_size` is the number that core has read from the environment.
void require_matching_launcher(int mpi_size, int announced_size);

}  // namespace cohort::mpi
