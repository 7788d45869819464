// The functions of Slurm's rows in the table in launchers.cpp.
#pragma once

#include "launch/launch.hpp"
#include "launch/variables.hpp"

namespace cohort::detail {

/// Whether the variables are those of a special step, such as salloc's shell, which has all of a
/// task's variables but is a single process.
bool is_slurm_shell(const Variables& variables);

/// Reads the step's layout, and the node and port of rank 0.
void complete_slurm(const Variables& variables, Launch& launch);

}  // namespace cohort::detail
