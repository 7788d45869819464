// Finds ranks whose data loaders are in different epochs, from their reports of their passes.
//
// Only passes over like loaders that began at the same moment are compared, so a loader that one
// rank uses alone is compared with nothing. Passes during which the ranks made a collective must
// start at the same place. Quiet passes, which had none, are compared as sets once a rank has moved
// on: a rank may make more of them than another, as for an evaluation, but not different ones.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "control/messages.hpp"

namespace cohort::detail {

class EpochComparison {
 public:
  /// Each returns the warnings that are due. A loader gets at most one.
  [[nodiscard]] std::vector<std::string> add(int rank, const PassReport& report);
  [[nodiscard]] std::vector<std::string> leave(int rank);

 private:
  using Start = std::pair<std::uint64_t, std::uint64_t>;  ///< An epoch, and a batch in it.
  using Key = std::pair<std::uint64_t, std::uint64_t>;    ///< A loader, and a moment.

  struct Passes {
    int rank = -1;
    std::set<Start> starts;
  };
  struct Moment {
    /// A rank can read several like loaders side by side, so its n-th pass is compared with the
    /// n-th of the rank that got so far first.
    std::vector<Passes> with_collectives;
    std::map<int, std::size_t> reported;
    Passes quiet;  ///< Of the rank that made the most.
  };
  struct Unsettled {
    std::uint64_t moment = 0;
    Passes quiet;
  };

  Moment& moment_of(const Key& key);
  void settle(std::uint64_t loader, Unsettled& unsettled);
  void compare(std::uint64_t loader, Passes& known, Passes passes);

  std::map<Key, Moment> moments_;
  std::deque<Key> by_age_;
  std::map<int, std::map<std::uint64_t, Unsettled>> unsettled_;  ///< By rank, then by loader.
  std::set<std::uint64_t> warned_;
  std::vector<std::string> due_;
};

}  // namespace cohort::detail
