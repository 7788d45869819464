// How the ranks compare calls on a stream-ordered backend, over the host backend beside it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "device/host_companion.hpp"
#include "device/launch_order.hpp"
#include "host/envelope.hpp"
#include "host/host_executor.hpp"

namespace cohort::detail {

struct EnqueuedCall {
  std::uint64_t number = 0;
  StoredRequest request;  ///< Its buffers are never touched.
  Position position;
};

/// Compares many collectives at a time.
class CollectiveComparison {
 public:
  CollectiveComparison(HostExecutor& host, const Topology& topology)
      : host_(host), topology_(topology) {}

  /// Collective. `calls` are this rank's next ones. Of those that all ranks have made, it returns
  /// how many are alike. If the first is not, it throws `SignatureMismatch`, or `TimeoutError` for
  /// calls in conflicting orders. A rank whose next call is on the host meets it as a mismatch.
  std::size_t compare(std::span<const EnqueuedCall* const> calls);

 private:
  void run(Request request, const cohort_signature* signature, const Request& cause);
  [[nodiscard]] std::uint64_t balance_of(const Request& request) const;
  [[noreturn]] void explain_conflict(const EnqueuedCall& call);

  HostExecutor& host_;
  const Topology& topology_;
  std::vector<std::uint64_t> words_;
};

/// The arguments that a mismatch shows beside those of the signature.
std::string describe_enqueued(const Request& request);

/// What each end of a transfer tells the other. The two may keep their data in different places.
struct TransferEnd {
  Envelope envelope;
  bool is_enqueued;  ///< It has gone to the stream-ordered backend, which the other end must use
                     ///< too.
  bool is_captured;
  std::uint64_t first;  ///< These two are of its `Position`.
  std::uint64_t last;
};

/// Waits for the other end, and returns its description. `position` is null unless this end has
/// been enqueued. The receiver throws `MismatchError` if the ends differ, and then does not answer.
TransferEnd meet_other_end(HostCompanion& companion, const Request& request,
                           const Position* position);

/// Throws `TimeoutError` if the ends of a transfer conflict with the order of other calls.
void require_same_position(const Request& request, const Position& position,
                           const TransferEnd& other, const Topology& topology);

}  // namespace cohort::detail
