// Carries out all calls on a stream-ordered backend, such as NCCL. A call on device memory that the
// backend can run as it is goes onto a stream, and the host waits neither for it nor for its
// comparison with the other ranks' calls. The others go to the staged or the host executor, which
// run on the host backend beside this one.
#pragma once

#include <map>
#include <mutex>

#include "device/backlog.hpp"
#include "device/staged_executor.hpp"

namespace cohort::detail {

class StreamExecutor final : public Executor {
 public:
  /// `host` runs on the companion's instance, and `staged` on `host`.
  StreamExecutor(const BackendInstance& instance, HostCompanion& companion, Watchdog& watchdog,
                 LaunchOrder& order, HostExecutor& host, StagedExecutor& staged);

  DeviceWork::Ptr accept(Request& request, bool is_blocking) override;
  [[nodiscard]] bool is_in_launch_order(const Request& request) const override;
  void run(const Request& request, const Execution& execution) override;
  DeviceWork::Ptr copy_locally(Request& send, Request& recv) override;

  /// Whether the request can be part of a batch of the backend's.
  [[nodiscard]] bool can_batch(const Request& request) const {
    return capabilities_.takes_batches() && is_direct(request);
  }
  /// `accept` for the calls of a batch other than its first.
  void accept_in_batch(Request& request) const;
  /// Enqueues one call or a batch. Each call is in progress on the queue of the same index.
  void enqueue(std::span<const Request* const> calls, std::span<Recorder* const> queues,
               const Execution& execution);

  /// Returns once the calls that are on the device have succeeded. Throws the job's failure.
  void await_enqueued() { backlog_.await_all(); }

  /// For when no more calls will come. Waits for those on the device, or for the job's failure.
  void close() noexcept;

 private:
  Executor& fallback_for(const Request& request);
  [[nodiscard]] bool is_direct(const Request& request) const;
  [[nodiscard]] bool may_capture(const Request& request) const;
  void capture(std::span<const Request* const> calls, const Recorder& queue, StreamWork& work,
               std::int64_t timeout_ns);
  void transfer_through_device(const Request& request, const Execution& execution,
                               const TransferEnd& other);
  void* side_stream(const Recorder* queue);

  const BackendInstance& instance_;
  HostCompanion& companion_;
  // Copies, because another thread may close the instance during `accept`.
  Capabilities capabilities_;
  Topology topology_;
  DeviceRuntime runtime_;
  HostExecutor& host_;
  StagedExecutor& staged_;
  Backlog backlog_;

  LaunchOrder& order_;
  LaunchOrder::Member member_{topology_};
  std::vector<Position> positions_;  ///< Guarded by the mutex of `order_`.

  std::mutex mutex_;
  /// The streams of async calls: one for each queue outside the launch order, and one under null.
  std::map<const Recorder*, DeviceRuntime::Owned> side_streams_;
};

}  // namespace cohort::detail
