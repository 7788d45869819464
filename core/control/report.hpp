// Turns what the server knows about the ranks into the text of warnings, errors and reports.
#pragma once

#include <string>
#include <vector>

#include "cohort/types.hpp"
#include "control/rank_view.hpp"

namespace cohort::detail {

/// "all_reduce #12 at train.cpp:40", with the peer and the group where there is one.
std::string name_wait(const CallWait& wait);

/// "; its last known call was ...", or nothing.
std::string name_last_call(const RankView& rank);

/// "<the wait> timed out after 30 s", or "<the wait> is stalled after 30 s".
std::string name_delay(const CallWait& wait, bool timed_out);

/// The ranks of a wait's communicator.
std::vector<int> members_of(const CallWait& wait, int world_size);

/// Whom a call waits for and what those ranks are doing. The rank is -1 if nobody is to blame.
Failure explain_wait(const RankViews& ranks, const CallWait& wait, bool timed_out);

/// What each rank passed to the call on which they differ.
Failure explain_mismatch(const RankViews& ranks, const CallWait& wait);

/// Says that no packet has come from the ranks `lost` for `time`.
Failure explain_unreachable(const std::vector<int>& lost, const std::string& hostnames,
                            Seconds time);

/// What every rank is doing.
std::string describe_job(const RankViews& ranks);

}  // namespace cohort::detail
