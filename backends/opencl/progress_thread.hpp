// The thread that carries out the enqueued batches of the world and of all its groups.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "backends/opencl/connections.hpp"
#include "backends/opencl/enqueued_batch.hpp"
#include "backends/opencl/messenger.hpp"

namespace cohort::opencl {

/// It runs one batch at a time, in the order of submission, which is also the order that core gives
/// them on the queues. It sleeps whenever it waits. Any thread may call the methods.
class ProgressThread {
 public:
  explicit ProgressThread(Connections connections);
  ProgressThread(const ProgressThread&) = delete;
  ProgressThread& operator=(const ProgressThread&) = delete;
  ~ProgressThread();

  /// The batch is released when it has run, or else after a failure.
  void submit(const std::shared_ptr<EnqueuedBatch>& batch);

  /// Ends the running batch soon, and all others without running them. The first cause is kept.
  void fail(const std::string& cause);
  void throw_if_failed() const;

  /// Whether a batch of this communicator has not been released yet.
  [[nodiscard]] bool has_work_of(const Members& members) const;
  /// Waits until none is left.
  void wait_for_work_of(const Members& members) const;

 private:
  void run();
  [[nodiscard]] std::shared_ptr<EnqueuedBatch> next_batch();
  void await(const Event& event) const;
  [[nodiscard]] bool holds_work_of(const Members& members) const;

  // Shared with OpenCL's callbacks, which may run after this object is gone.
  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::atomic<bool> has_failed_ = false;
  Messenger messenger_;

  mutable std::mutex mutex_;  // Guards the three members below.
  std::deque<std::shared_ptr<EnqueuedBatch>> batches_;
  std::string cause_;
  bool is_closing_ = false;
  mutable std::condition_variable batches_changed_;

  std::thread thread_;
};

}  // namespace cohort::opencl
