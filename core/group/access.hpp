// For code inside libcohort: the way between the public handles and what is behind them.
#pragma once

#include "cohort/communicator.hpp"
#include "group/group.hpp"

namespace cohort::detail {

struct Access {
  /// Throws if the communicator's scope has ended.
  static Group& group(const Communicator& comm) { return comm.group(); }
  static Communicator handle(std::shared_ptr<Group> group) {
    return Communicator(std::move(group));
  }
  /// A null call gives a `Work` with nothing to wait for.
  static Work handle(PendingCall::Ptr call) noexcept { return Work(call.release()); }
  /// Empties a `Work`. Dropping the result waits only for the host's part of the call.
  static PendingCall::Ptr take(Work& work) noexcept {
    return PendingCall::Ptr(std::exchange(work.call_, nullptr));
  }
};

}  // namespace cohort::detail
