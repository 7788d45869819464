// Turns what the server knows about the ranks into the text of warnings, errors and reports.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cohort/types.hpp"
#include "control/messages.hpp"

namespace cohort::detail {

/// What the server knows about one rank.
struct RankView {
  bool arrived = false;
  bool left = false;
  bool silent = false;  ///< It did not answer the last poll.
  Blocked blocked;
  std::string host;
  std::map<std::string, std::vector<PastCall>> histories;  ///< By communicator.
  std::vector<Wait> waits;
};

using RankViews = std::vector<RankView>;

/// "all_reduce #12 at train.cpp:40", with the peer and the group where there is one.
std::string name_wait(const Wait& wait);

/// "; its last known call was ...", or nothing.
std::string name_last_call(const RankView& rank);

/// The ranks of a wait's communicator.
std::vector<int> members_of(const Wait& wait, int world_size);

/// Whom a call waits for and what those ranks are doing. The rank is -1 if nobody is to blame.
Failure explain_wait(const RankViews& ranks, const Wait& wait, bool timed_out);

/// What each rank passed to the call on which they differ.
Failure explain_mismatch(const RankViews& ranks, const Wait& wait);

/// That no packet has come from these ranks for so long. `host` may list several.
Failure explain_unreachable(const std::vector<int>& lost, const std::string& host, Seconds time);

/// What every rank is doing.
std::string describe_job(const RankViews& ranks);

}  // namespace cohort::detail
