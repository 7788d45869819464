// The scenarios. Each runs on every rank of a job on `nccl`, and throws if something is wrong.
#pragma once

#include "workbench.hpp"

namespace scenarios {

void average_tail(Workbench& bench);
void transfers(Workbench& bench);
void groups(Workbench& bench);
void allocation(Workbench& bench);
void training(Workbench& bench);
void graphs(Workbench& bench);

/// This one starts its own ranks, since they must outlive a failed job.
void recovery(int ranks, bool is_quick);

}  // namespace scenarios
