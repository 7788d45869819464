// The place that a batch of calls holds in a command queue while the host carries it out.
#pragma once

#include <atomic>
#include <vector>

#include "backends/opencl/algorithms.hpp"
#include "backends/opencl/device_context.hpp"
#include "backends/opencl/handles.hpp"

namespace cohort::opencl {

/// The queue gets these commands, in this order:
///
///   1. A map of each buffer, after which the host may touch it.
///   2. A marker, `ready()`.
///   3. A barrier that holds the queue until `release` is called.
///   4. An unmap of each buffer.
///   5. A marker, `done()`.
class EnqueuedBatch {
 public:
  /// Only enqueues. `members` must live until the batch is released.
  EnqueuedBatch(std::vector<SavedCall> calls, const Members& members, DeviceContext& context,
                cl_command_queue queue);

  [[nodiscard]] const std::vector<SavedCall>& calls() const { return calls_; }
  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] const Event& ready() const { return ready_; }
  [[nodiscard]] const Event& done() const { return done_; }

  /// Lets the queue go on. The host must not touch the buffers afterwards.
  void release(bool has_succeeded) noexcept;
  [[nodiscard]] bool has_succeeded() const { return has_succeeded_; }

 private:
  void enqueue(DeviceContext& context, cl_command_queue queue);

  std::vector<SavedCall> calls_;
  const Members& members_;
  Event ready_;
  Event released_;
  // PoCL 3.1 frees a command that fails while it waits for an event, unless something holds it.
  Event barrier_;
  Event done_;
  std::atomic<bool> has_succeeded_ = false;
};

}  // namespace cohort::opencl
