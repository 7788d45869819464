// Carries out all calls on a stream-ordered backend, such as NCCL. A call on GPU memory that the
// backend can run as it is goes onto a stream, and the host does not wait for it. The others go to
// the staged or the host executor. Signatures are compared through the control plane's store,
// because a comparison through the backend would make the host wait for the GPU.
#pragma once

#include <map>
#include <mutex>

#include "device/backlog.hpp"
#include "device/staged_executor.hpp"

namespace cohort::detail {

class StreamExecutor final : public Executor {
 public:
  StreamExecutor(const BackendInstance& instance, Watchdog& watchdog, HostExecutor& host,
                 StagedExecutor& staged)
      : instance_(instance),
        capabilities_(instance.capabilities()),
        ranks_(instance.topology().size()),
        host_(host),
        staged_(staged),
        backlog_(instance, watchdog) {}

  DeviceWork::Ptr accept(Request& request, bool is_blocking) override;
  [[nodiscard]] bool only_enqueues(const Request& request) const override;
  void run(const Request& request, const Execution& execution) override;
  DeviceWork::Ptr copy_locally(Request& send, Request& recv) override;

  /// For when no more calls will come. Waits for those on the GPU, or for the job's failure.
  void close() noexcept;

 private:
  Executor& fallback_for(const Request& request);
  void enqueue(const Request& request, const Execution& execution);
  void compare_envelopes(const Request& request) const;
  void* side_stream(const Recorder* queue);

  const BackendInstance& instance_;
  // Copies, because another thread may close the instance during `accept`.
  Capabilities capabilities_;
  int ranks_;
  HostExecutor& host_;
  StagedExecutor& staged_;
  Backlog backlog_;

  std::mutex mutex_;
  std::map<const Recorder*, Gpu::Owned> side_streams_;  ///< For each queue's async calls.
};

}  // namespace cohort::detail
