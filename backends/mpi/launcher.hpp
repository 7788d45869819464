// The mpiexec that belongs to the MPI library in this process.
#pragma once

#include <string>
#include <vector>

namespace cohort::mpi {

/// The command that starts `nproc` copies of a program on this node, up to the program's name.
/// Throws if this MPI has no launcher that can.
std::vector<std::string> launch_command(int nproc);

}  // namespace cohort::mpi
