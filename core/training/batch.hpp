// Runs the named operations that all ranks of a Coordinator have submitted. A batch is those that
// share one call.
#pragma once

#include <functional>
#include <vector>

#include "cohort/communicator.hpp"
#include "training/negotiator.hpp"

namespace cohort::detail {

/// One rank's side of a named operation.
struct Submission : NamedCall {
  ConstBuffer in;
  Buffer out;
  std::function<Buffer(std::size_t)> resize;  ///< Makes `out` for all_gather_v.
  CallOptions options;
};

/// Collective. Runs one of the negotiator's batches to its end. `divisor` is what an average
/// divides by.
void run_batch(const Communicator& comm, const std::vector<const Submission*>& batch, int divisor);

/// The same on a rank that has joined, which contributes values that change no result.
void run_batch_without_data(const Communicator& comm, const std::vector<TensorSignature>& batch,
                            int divisor, const CallOptions& options);

}  // namespace cohort::detail
