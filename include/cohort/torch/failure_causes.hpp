// Tells all ranks why a step of training has failed on some of them. Not public.
#pragma once

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

// A text of fixed length for each rank, so that one call gathers them. Every rank of the group
// calls either `tell` or `hear`.
class FailureCauses {
 public:
  // `own` is empty on a rank that has not failed by itself.
  FailureCauses(Communicator group, const std::string& own)
      : group_(std::move(group)), texts_(length * group_.get_world_size()) {
    std::copy_n(own.begin(), std::min(own.size(), length - 1), own_part().begin());
  }

  // For a rank that knows of the failure. The result borrows this object.
  Work tell(const CallOptions& call) { return group_.all_gather_async(own_part(), texts_, call); }

  // For the other ranks: the error that they throw.
  [[nodiscard]] Error hear(const CallOptions& call) {
    group_.all_gather(own_part(), texts_, call);
    std::string ranks;
    std::string first_cause;
    int first = -1;
    for (int rank = 0; rank < group_.get_world_size(); ++rank) {
      const std::string cause(reinterpret_cast<const char*>(&texts_[length * rank]));
      if (cause.empty()) continue;
      ranks += c10::str(ranks.empty() ? "rank " : " and rank ", group_.to_world_rank(rank));
      if (first != -1) continue;
      first = group_.to_world_rank(rank);
      first_cause = cause;
    }
    if (first == -1) return Error("no gradients were combined, since another model's step failed");
    return Error(
        "no gradients were combined, since the step failed on " + ranks + ": " + first_cause,
        first);
  }

 private:
  static constexpr std::size_t length = 512;

  [[nodiscard]] std::span<std::uint8_t> own_part() {
    return std::span(texts_).subspan(length * group_.get_rank(), length);
  }

  Communicator group_;
  std::vector<std::uint8_t> texts_;
};

}  // namespace cohort::detail
