// Compares the ranks' signatures through the control plane's store, many calls at a time. Each
// batch goes up a tree of the ranks, and the verdict comes down.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "call/request.hpp"
#include "call/topology.hpp"
#include "control/store_client.hpp"

namespace cohort::detail {

/// One collective as one rank made it, or as all ranks of a subtree did.
struct CallSummary {
  cohort_signature signature;
  /// For all_to_all_v: hashes of the counts sent, minus those of the counts expected. Over all
  /// ranks they add up to 0 if each expects what the others send.
  std::uint64_t balance;
  std::uint64_t differs;  ///< Whether two ranks of the subtree have different signatures.
};

CallSummary summarise_call(const Request& request, int rank);

class StoreComparison {
 public:
  struct Verdict {
    std::uint64_t equal_calls;   ///< So many of the calls are the same on all ranks.
    std::uint64_t next_differs;  ///< Whether the one after them is not.
  };

  static constexpr std::size_t batch_limit = 4096;

  StoreComparison(Client& control, const Topology& topology)
      : store_(control), topology_(topology) {}

  /// Collective. `calls` are this rank's next ones; the verdict covers those that all ranks have
  /// made, so at least one. `meanwhile` runs after every `period` of waiting. There is no verdict
  /// if the job fails or the server goes away.
  std::optional<Verdict> compare(std::vector<CallSummary>& calls, Seconds period,
                                 const std::function<void()>& meanwhile);

  [[nodiscard]] const StoreClient& store() const { return store_; }

 private:
  StoreClient store_;
  const Topology& topology_;
  std::uint64_t round_ = 0;
};

}  // namespace cohort::detail
