// Tracks which members have closed each communicator, and finds the calls and messages that they
// have left without a partner.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "control/rank_view.hpp"

namespace cohort::detail {

class Closings {
 public:
  using ClosesByRank = std::map<int, Close>;

  void add(int rank, const Close& close);

  /// If all members have closed the communicator of `close`, forgets it and returns their messages.
  /// Otherwise returns none.
  [[nodiscard]] ClosesByRank take_if_complete(const Close& close);

  /// The failure, if `rank` waits for a member that has closed without making its part of the call.
  [[nodiscard]] std::optional<Failure> find_early_leaver(int rank, const CallWait& wait,
                                                         const RankViews& ranks) const;

  /// The failure, if one member has sent a message that another never received.
  [[nodiscard]] static std::optional<Failure> find_unreceived(const ClosesByRank& closes);

 private:
  struct Closing {
    ClosesByRank closes;
    int earliest = -1;  ///< The rank in `closes` that made the fewest collectives.
  };

  std::map<std::string, Closing> groups_;
};

}  // namespace cohort::detail
