// What the control plane's server knows about each rank, as it changes during a job.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "control/messages.hpp"

namespace cohort::detail {

/// Names one of the server's connections. A later connection has a greater id.
using ConnectionId = std::uint64_t;

struct RankView {
  bool arrived = false;       ///< Its `Hello` has come.
  bool left = false;          ///< It has closed the world.
  bool unresponsive = false;  ///< It is connected, and has not answered the last poll.
  std::optional<ConnectionId> connection;
  std::string hostname;  ///< For messages, which may precede the `Membership`.
  // From its `Status` messages.
  std::map<std::string, std::vector<PastCall>> histories;  ///< By the communicator's id.
  std::vector<CallWait> waits;
  Blocked blocked;
};

/// Indexed by world rank.
using RankViews = std::vector<RankView>;

}  // namespace cohort::detail
