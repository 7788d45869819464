// What the table of launchers needs of Slurm beyond its columns.
#pragma once

#include "launch/launch.hpp"
#include "launch/variables.hpp"

namespace cohort::detail {

/// salloc's shell can be a step of its own, with all of a task's variables, yet is one process.
bool is_slurm_shell(const Variables& variables);

/// Reads the step's layout, and the node and port of rank 0.
void complete_slurm(const Variables& variables, Launch& launch);

}  // namespace cohort::detail
