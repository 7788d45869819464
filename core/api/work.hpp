// Makes the public handle for a pending call.
#pragma once

#include "cohort/work.hpp"
#include "group/pending_call.hpp"

namespace cohort::detail {

struct WorkAccess {
  /// A null call gives a `Work` with nothing to wait for.
  static Work handle(PendingCall::Ptr call) noexcept { return Work(call.release()); }
};

}  // namespace cohort::detail
