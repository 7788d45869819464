// What the rest of cohort tells the objects of `SilenceOtherRanks`.
#pragma once

namespace cohort::detail {

/// For those that were made for an earlier world of an elastic job: whether this process is rank 0
/// of the current one. Throws `Error` if no descriptor is free.
void follow_rank_in_silence(bool is_main_process);

}  // namespace cohort::detail
