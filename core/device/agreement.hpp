// Compares the ranks' signatures through the store, where the backend's own calls cannot: they run
// on a GPU, which must not wait for the host.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "call/request.hpp"
#include "call/topology.hpp"
#include "health/job.hpp"

namespace cohort::detail {

/// What one rank says about one collective.
struct Claim {
  cohort_signature signature;
  /// Over all ranks these add up to 0 if each expects what the others send in an all_to_all_v.
  std::uint64_t balance;
  std::uint64_t differs;
};

Claim claim_of(const Request& request, int rank);

/// One batch goes up a tree of the ranks, and its verdict comes down.
class Agreement {
 public:
  struct Verdict {
    std::uint64_t agreed;   ///< So many of the claims are the same on all ranks.
    std::uint64_t differs;  ///< Whether the next one is not.
  };

  static constexpr std::size_t batch_limit = 4096;

  Agreement(const Job& job, const Topology& topology) : job_(job), topology_(topology) {}

  /// Collective. `claims` are this rank's next ones; the verdict covers those that all ranks have,
  /// so at least one. `meanwhile` runs every `period` of waiting. None if the job or its store
  /// ends.
  std::optional<Verdict> settle(std::vector<Claim>& claims, Seconds period,
                                const std::function<void()>& meanwhile);

 private:
  [[nodiscard]] std::string key(const char* way, int rank) const;
  [[nodiscard]] std::optional<std::string> take(const std::string& key, Seconds period,
                                                const std::function<void()>& meanwhile) const;

  const Job& job_;
  const Topology& topology_;
  std::uint64_t round_ = 0;
};

}  // namespace cohort::detail
