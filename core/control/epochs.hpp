// Finds ranks whose data loaders are in different epochs, from the passes that they report.
//
// Two passes are compared only if their loaders have the same options and they began at the same
// sync point, that is, after the same collectives. So a loader that one rank uses alone is compared
// with nothing. Passes during which the ranks made a collective must start at the same epoch and
// batch. Local passes, which made none, are compared as sets once a rank is at a later sync point:
// a rank may make more of them than another, as for an evaluation, but not different ones.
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
  using Key = std::pair<std::uint64_t, std::uint64_t>;    ///< A loader, and a sync point.

  struct Passes {
    int rank = -1;
    std::set<Start> starts;
  };
  /// What the ranks have reported of one loader at one sync point.
  struct Reports {
    /// A rank can read several equal loaders side by side, so its n-th pass is compared with the
    /// n-th pass of the first rank that reported so many.
    std::vector<Passes> with_collectives;
    std::map<int, std::size_t> count_by_rank;
    Passes local;  ///< Of the rank that made the most.
  };
  /// A rank's local passes at its current sync point, which cannot be compared yet.
  struct Deferred {
    std::uint64_t sync_point = 0;
    Passes local;
  };

  Reports& reports_at(const Key& key);
  void compare_deferred(std::uint64_t loader, Deferred& deferred);
  void compare(std::uint64_t loader, Passes& known, Passes passes);

  std::map<Key, Reports> reports_;
  std::deque<Key> by_age_;
  std::map<int, std::map<std::uint64_t, Deferred>> deferred_;  ///< By rank, then by loader.
  std::set<std::uint64_t> warned_;
  std::vector<std::string> due_;
};

}  // namespace cohort::detail
