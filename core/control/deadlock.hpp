// Decides from the ranks' answers to polls whether they wait for each other for good.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "control/rank_view.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

class DeadlockDetector {
 public:
  struct Finding {
    /// If false, some rank has a thread that may yet make the missing call, and this is a warning.
    bool is_certain = false;
    Failure failure;
  };

  /// Whether it is time to poll the ranks, because all have said that they are blocked.
  [[nodiscard]] bool wants_poll(const RankViews& ranks, Deadline now);

  /// Takes the answers to that poll. There is a finding only if nothing has moved since the poll
  /// before, and every call still waits for some rank to enter it. The same warning is not given
  /// twice.
  [[nodiscard]] std::optional<Finding> conclude(const RankViews& ranks);

 private:
  std::optional<Deadline> blocked_since_;
  Deadline next_poll_{};
  /// Of each rank at the last poll, if all were blocked: `Blocked::progress` and
  /// `Blocked::wakeups`.
  std::vector<std::uint64_t> progress_;
  std::vector<std::uint64_t> wakeups_;
  std::set<std::set<std::string>> warned_;  ///< The call sites of each warning given.
};

}  // namespace cohort::detail
