// Carries out calls on device memory while the host waits. It copies the data through pinned memory
// and lets the host executor do the rest. Only a backend that takes device pointers without being
// stream-ordered, such as a CUDA-aware MPI, gets them as they are.
#pragma once

#include "device/stream_work.hpp"
#include "host/host_executor.hpp"
#include "plugin/instance.hpp"

namespace cohort::detail {

/// It touches the device's runtime only once a call needs it.
class StagedExecutor final : public Executor {
 public:
  StagedExecutor(const BackendInstance& instance, HostExecutor& host)
      : instance_(instance),
        failure_(instance.failure()),
        checks_(instance.services().settings.checks),
        accelerator_(instance.backend().facts.accelerator),
        capabilities_(instance.capabilities()),
        host_(host),
        works_(failure_) {}

  DeviceWork::Ptr accept(Request& request, bool is_blocking) override;
  void run(const Request& request, const Execution& execution) override;
  DeviceWork::Ptr copy_locally(Request& send, Request& recv) override;

  /// The first half of `accept`. Throws an `Error` for a buffer or stream that cannot be used, and
  /// marks the signature as that of a call on device memory.
  cohort_stream_facts check_buffers(Request& request, bool may_capture) const;
  /// The second half.
  DeviceWork::Ptr begin_work(const Request& request, std::uint64_t capture);

 private:
  void run_through_host(const Request& request, Execution execution);

  const BackendInstance& instance_;
  const FailureLatch& failure_;
  // Copies, because another thread may close the instance during `accept`.
  bool checks_;
  const cohort_accelerator* accelerator_;
  Capabilities capabilities_;
  HostExecutor& host_;
  StreamWorkPool works_;
};

}  // namespace cohort::detail
