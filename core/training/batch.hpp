// Runs the named operations that all ranks of a Coordinator have submitted. A batch is those that
// share one call.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "cohort/communicator.hpp"
#include "device/device_runtime.hpp"
#include "group/pending_call.hpp"
#include "training/negotiator.hpp"

namespace cohort::detail {

/// One rank's side of a named operation.
struct Submission : NamedCall {
  ConstBuffer in;
  Buffer out;
  std::function<Buffer(std::size_t)> resize;  ///< Makes `out` for all_gather_v.
  CallOptions options;
  /// For device buffers: recorded on the caller's stream at the submission. The stream's handle is
  /// not used after that, since it may mean another stream on the thread that runs the batch.
  std::shared_ptr<const DeviceRuntime::Owned> is_ready{};
};

/// One thread at a time may use it.
class BatchRunner {
 public:
  /// Collective. Runs one of the negotiator's batches. `divisor` is what an average divides by. A
  /// batch on a device may only have been enqueued, and then the result is its call; otherwise
  /// null.
  std::shared_ptr<PendingCall> run(const Communicator& comm,
                                   const std::vector<const Submission*>& batch, int divisor);

  /// The same on a rank that has joined, which contributes values that change no result.
  void run_without_data(const Communicator& comm, const std::vector<TensorSignature>& batch,
                        int divisor, const CallOptions& options);

 private:
  void* stream_on(const DeviceRuntime& runtime);

  std::optional<DeviceRuntime> runtime_;
  DeviceRuntime::Owned stream_;
};

/// Lets one named operation wait for the call of its batch.
DeviceWork::Ptr share_of(std::shared_ptr<PendingCall> call);

}  // namespace cohort::detail
