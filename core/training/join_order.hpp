// Tells which rank joined last, among ranks that joined in the same round of a Coordinator.
//
// A rank with nothing pending takes no part in rounds, so a round cannot tell such ranks apart,
// however long one of them has kept the others waiting. Their clocks cannot either: a rank that is
// kept from its core looks older than it is. So each rank writes its number under one key of the
// job's store as it joins, and the number that stays there is the last.
#pragma once

#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

/// Says that this rank of `group` is joining. It does not wait.
void announce_join(const Communicator& group);

/// Collective. The one of `candidates`, which are ascending ranks of `group`, that announced its
/// join last. If the store cannot say, it is the highest.
int find_last_to_join(const Communicator& group, const std::vector<int>& candidates,
                      const CallOptions& options);

}  // namespace cohort::detail
