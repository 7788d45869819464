// Stopping all ranks at the same step when one of them is preempted.
#pragma once

#include <csignal>
#include <memory>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/world.hpp"

namespace cohort {

/// While it lives, the listed signals ask the job to stop instead of ending this process.
/// One may exist at a time.
class COHORT_API StopRequest {
 public:
  /// Installs the handlers. Not collective. Throws `Error` for a signal that cannot be caught.
  explicit StopRequest(const std::vector<int>& signals = {SIGTERM});
  StopRequest(const StopRequest&) = delete;
  StopRequest& operator=(const StopRequest&) = delete;

  /// Puts the previous handlers back.
  ~StopRequest();

  /// Asks for a stop from this rank, as a signal would. Not collective.
  void request() noexcept;

  /// Collective. Whether any rank has been asked to stop; the same answer on all of them.
  [[nodiscard]] bool agreed(const Communicator& comm = world(), const CallOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cohort
