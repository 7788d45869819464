// Several calls that start together. docs/operations.md describes batches.
#pragma once

#include <memory>

#include "cohort/world.hpp"

namespace cohort {

/// A list of calls on one communicator that advance together, so that its sends and receives cannot
/// wait for each other. On `nccl` it is one NCCL group; other backends run the calls side by side.
///
/// All ranks list the same collectives, in one order. A send or receive may match one that is in no
/// batch. The buffers are all on one device, and no call may touch what another one writes. A batch
/// borrows them while it runs, and can be run again and again, by one thread at a time.
class COHORT_API CallBatch {
 public:
  /// An empty batch. Not collective.
  explicit CallBatch(const Communicator& comm = world());
  /// An object that has been moved from throws `Error` on use.
  CallBatch(CallBatch&& other) noexcept;
  CallBatch& operator=(CallBatch&& other) noexcept;
  ~CallBatch();

  // These add the call of `Communicator` that has the same name, and start nothing. They throw
  // `Error` beyond 2,048 calls.

  CallBatch& send(AsyncInput in, int destination);
  CallBatch& recv(Buffer out, int source);
  CallBatch& all_reduce(Buffer data, Reduction op = Op::sum);
  CallBatch& broadcast(Buffer data, int root = 0);
  CallBatch& all_gather(AsyncInput in, Buffer out);
  CallBatch& reduce_scatter(AsyncInput in, Buffer out, Reduction op = Op::sum);

  /// Runs the calls, and returns as a blocking call of `Communicator` does. If one has bad
  /// arguments, it throws `Error` before any has started.
  void run(const CallOptions& options = {});
  /// The same, but it returns at once. The batch may be changed or destroyed meanwhile.
  Work run_async(const CallOptions& options = {});

 private:
  struct State;
  [[nodiscard]] State& state() const;

  std::unique_ptr<State> state_;
};

}  // namespace cohort
