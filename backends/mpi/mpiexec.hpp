// Finds the mpiexec that belongs to the MPI library in this process, for a spawn.
#pragma once

#include <string>
#include <vector>

namespace cohort::mpi {

/// The command that starts `nproc` copies of a program on this node; the caller appends the
/// program. Throws `std::runtime_error` if this MPI has no mpiexec that can do so.
std::vector<std::string> launch_command(int nproc);

}  // namespace cohort::mpi
