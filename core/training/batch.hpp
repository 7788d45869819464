// Carries out what the Coordinator's ranks have agreed on.
#pragma once

#include <functional>
#include <vector>

#include "cohort/coordinator.hpp"
#include "training/negotiator.hpp"

namespace cohort::detail {

/// One rank's side of a named operation.
struct Submission {
  NamedCall request;
  ConstBuffer in;
  Buffer out;
  std::function<Buffer(std::size_t)> resize;  ///< Makes `out` for all_gather_v.
  CallOptions options;
};

/// Collective. Runs one of the negotiator's batches to its end. `divisor` is what an average
/// divides by.
void run_batch(const Communicator& comm, const std::vector<const Submission*>& batch, int divisor);

/// The same on a rank that has joined, and so has no data of its own.
void shadow_batch(const Communicator& comm, const std::vector<Form>& batch, int divisor,
                  const CallOptions& options);

}  // namespace cohort::detail
