// What join() needs beside the rounds: the rank that joined last, and the advice to call it.
#pragma once

#include <vector>

#include "cohort/communicator.hpp"
#include "control/failure_latch.hpp"

namespace cohort::detail {

/// Writes this rank's number under one key of the job's store, without waiting. The number that
/// stays there is that of the last rank to join. A round cannot tell that, since a rank with
/// nothing pending takes no part in rounds, however long it keeps the others waiting. The ranks'
/// clocks cannot either: a rank that is kept from its core seems to have joined earlier than it
/// did.
void announce_join(const Communicator& group);

/// Collective. The one of `candidates`, which are ascending ranks of `group`, that announced its
/// join last. If the store cannot say, it is the highest.
int find_last_to_join(const Communicator& group, const std::vector<int>& candidates,
                      const CallOptions& options);

/// Throws the job's failure with advice to call `join`, if the cause is a rank that left early. The
/// usual reason for that is that it had fewer batches. Otherwise it returns.
void advise_join_if_left_early(const FailureLatch& failure);

}  // namespace cohort::detail
