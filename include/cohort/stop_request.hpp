// Stops all ranks at the same step when one of them is preempted.
#pragma once

#include <csignal>
#include <memory>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/world.hpp"

namespace cohort {

/// While this object lives, the listed signals only record a request to stop, which the training
/// loop polls with `agreed`. A process may have one such object at a time.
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

  /// Collective. Whether any rank has been asked to stop. All ranks get the same answer. Throws as
  /// `Communicator`'s operations do.
  [[nodiscard]] bool agreed(const Communicator& comm = world(), const CallOptions& options = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace cohort
