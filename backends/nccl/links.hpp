// Knows which ranks of a communicator this one has connected to for sends and receives.
#pragma once

#include <set>
#include <span>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::nccl {

inline bool is_transfer(const Call& call) {
  return call.raw().operation == COHORT_SEND || call.raw().operation == COHORT_RECV;
}

/// NCCL connects each direction between two ranks at its first use, and fails or hangs unless the
/// two ranks' groups have the same new directions. A send_recv could then not match a plain receive
/// and send. So the first transfer between two ranks connects both directions.
///
/// It needs no lock, since core submits one call at a time.
class Links {
 public:
  /// Notes the calls, and returns the peers that they are the first to need.
  std::vector<int> add(std::span<const Call> calls) {
    std::vector<int> new_peers;
    for (const Call& call : calls) {
      has_all_ = has_all_ || call.raw().operation == COHORT_ALL_TO_ALL;
      if (has_all_ || !is_transfer(call)) continue;
      const int peer = call.raw().operation == COHORT_SEND ? call.destination() : call.source();
      if (peers_.insert(peer).second) new_peers.push_back(peer);
    }
    return new_peers;
  }

 private:
  bool has_all_ = false;
  std::set<int> peers_;
};

}  // namespace cohort::nccl
