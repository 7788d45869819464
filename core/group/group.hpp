// The state behind a Communicator. It validates each call, puts it in order, records it, hands it
// to an executor, and turns whatever goes wrong there into the job's failure.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "device/stream_executor.hpp"
#include "group/call_queue.hpp"
#include "group/inbox.hpp"
#include "group/job.hpp"
#include "group/transfer_poller.hpp"

namespace cohort::detail {

class Group : public std::enable_shared_from_this<Group> {
 public:
  /// Further steps of a call. They run in its turn and under its timeout, so the other ranks see
  /// one call, and no other thread's call can come between the steps.
  using FollowUp = std::function<void()>;

  /// One call of a batch. The caller provides only the request.
  struct BatchMember {
    Request request;
    CallQueue* queue = nullptr;
    DeviceWork::Ptr device_work{};
    bool is_in_launch = false;  ///< It is part of the one batch that the backend gets.
  };

  /// Collective. The instance must have agreed on its capabilities. A subgroup gives its parent.
  Group(std::shared_ptr<Job> job, std::unique_ptr<BackendInstance> instance,
        const Group* parent = nullptr);
  ~Group() { close(); }

  /// Runs a collective, a send or a recv.
  void call(Request&& request, const FollowUp* follow_up = nullptr);
  PendingCall::Ptr call_async(Request& request);
  void send_recv(Request&& send, Request&& recv);
  /// The result is null if the call has had its effect already.
  PendingCall::Ptr send_recv_async(Request&& send, Request&& recv);
  /// The same two for calls that have the same options, and must advance together.
  void batch(std::span<BatchMember> members);
  PendingCall::Ptr batch_async(std::span<BatchMember> members);

  /// These two are for requests with a tag. A blocking send returns null. A blocking receive is
  /// still to be waited for.
  PendingCall::Ptr send_tagged(Request&& request, bool is_blocking);
  PendingCall::Ptr recv_tagged(Request&& request, int* sender, bool is_blocking);

  /// For a `FollowUp`: runs one more collective on host memory, without comparing signatures.
  void run_follow_up(Request&& request);

  /// Runs `request`, after which `choose` lists the ranks of this group that form a new one with
  /// this rank. Returns null if this rank is not listed.
  std::shared_ptr<Group> make_subgroup(const Request& request,
                                       const std::function<std::vector<int>()>& choose);

  /// The same among the ranks that the request lists, with no call on the others.
  std::shared_ptr<Group> make_subgroup_among(Request&& request);

  /// Returns once the calls that this group or any subgroup of the job has enqueued on a device
  /// have succeeded. Throws the job's failure, which is the only sign that their results are void.
  void await_device_calls();

  /// Finishes the queued calls, and ends this rank's part. For the world that also closes every
  /// subgroup, and leaves the job.
  void close() noexcept;

  /// Has `close` begin with `action`, which may still make calls, and must not throw. It is for
  /// work that is pending outside the group's queues. Set it before another thread can close.
  void before_close(std::function<void()> action) { before_close_ = std::move(action); }

  /// For the world, in a forked child: makes every later call on it or a subgroup throw, and
  /// `close` do nothing.
  void abandon_in_child() noexcept;

  /// Whether no collective of this rank is running or queued.
  [[nodiscard]] bool is_idle() const noexcept { return collectives_.is_empty(); }
  [[nodiscard]] bool is_closed() const noexcept { return closed_.load(std::memory_order_relaxed); }
  [[nodiscard]] const Topology& topology() const { return topology_; }
  /// What the backend does itself.
  [[nodiscard]] const Capabilities& capabilities() const { return capabilities_; }
  /// For host buffers.
  [[nodiscard]] PackLimits pack_limits() const { return pack_limits_; }
  /// These two only until the group is closed. The second carries host buffers.
  [[nodiscard]] const BackendInstance& instance() const { return *instance_; }
  [[nodiscard]] const BackendInstance& host_instance() const {
    return companion_ != nullptr ? companion_->instance() : *instance_;
  }
  [[nodiscard]] Job& job() const { return *job_; }
  /// Null unless the backend needs the application's threads. It lives as long as this group.
  [[nodiscard]] Funnel* funnel() const { return funnel_.get(); }
  [[nodiscard]] GroupName& name() { return name_; }
  /// Of the collectives.
  [[nodiscard]] Recorder& recorder() { return collectives_.recorder; }

 private:
  void require_thread_that_may_wait(const Request& request) const;
  void admit(Request& request) const;
  [[nodiscard]] Executor& executor_for(const Request& request);
  [[nodiscard]] CallQueue& queue_for(const Request& request);
  [[nodiscard]] CallQueue& make_transfer_queue(const Request& request);
  [[nodiscard]] bool is_polled(const Request& request) const;
  [[nodiscard]] CallQueue::Perform async_performer();
  void perform(Executor& executor, Request& request, CallQueue& queue, DeviceWork* device_work,
               const FollowUp* follow_up);
  PendingCall::Ptr start(Executor& executor, Request& request, CallQueue& queue,
                         DeviceWork::Ptr device_work);
  Close finish_calls() noexcept;

  // This is in subgroups.cpp.
  std::shared_ptr<Group> create_subgroup(Topology topology, std::vector<int> ranks,
                                         const BackendInstance* parent);

  // These are in tagged.cpp.
  Inbox& inbox();
  PendingCall::Ptr start_reading(Request& request);

  // These are in batches.cpp.
  void admit_pair(Request& send, Request& recv) const;
  bool try_polling_pair(Request& send, Request& recv);
  PendingCall::Ptr start_send_recv(Request& send, Request& recv, bool is_blocking);
  PendingCall::Ptr start_batch(std::span<BatchMember> members, bool is_blocking);
  PendingCall::Ptr start_together(std::span<BatchMember> members, bool is_blocking);
  PendingCall::Ptr launch(std::span<BatchMember> members);
  void finish_blocking(PendingCall::Ptr call, void* stream) const;

  std::shared_ptr<Job> job_;
  std::shared_ptr<BackendInstance> instance_;
  std::shared_ptr<HostCompanion> companion_;  ///< Only beside a stream-ordered backend.
  // Copies, which outlive the instance.
  Topology topology_;
  Capabilities capabilities_;
  PackLimits pack_limits_;
  std::shared_ptr<Funnel> funnel_;
  GroupName name_;

  HostExecutor host_executor_;
  StagedExecutor staged_executor_;  ///< It carries calls on device memory through the host.
  std::optional<StreamExecutor> stream_executor_;  ///< Only on a stream-ordered backend.

  CallQueue collectives_;
  std::mutex mutex_;  ///< Guards `transfers_` until the group is closed.
  std::map<std::pair<int, Operation>, CallQueue> transfers_;  ///< By peer, and send or recv.
  /// The same queues, to be found without the mutex: each peer's send, and then its recv.
  std::vector<std::atomic<CallQueue*>> transfers_by_peer_;
  std::optional<TransferPoller> poller_;  ///< Only if the backend polls transfers.
  std::once_flag has_inbox_;
  std::unique_ptr<Inbox> inbox_;  ///< From the first tagged receive on.
  /// How many groups of each list `make_subgroup_among` has made. The collectives' turn guards it.
  std::map<std::vector<int>, std::uint64_t> meetings_;

  std::function<void()> before_close_;
  std::atomic<bool> closed_ = false;
  /// Points to this group in a forked child. The threads that its destructor would join do not
  /// exist there, so it must never be destroyed.
  std::shared_ptr<Group> leaked_in_child_;
};

}  // namespace cohort::detail
