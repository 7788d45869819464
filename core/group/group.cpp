#include "group/group.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "call/description.hpp"
#include "call/validation.hpp"
#include "group/recorded_call.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

// How the control plane knows one of a communicator's queues. `peer` is -1 for the collectives.
CallWait identity_of(const Topology& topology, CallKind kind, int peer) {
  return {kind, topology.id, topology.is_world() ? std::vector<int>() : topology.members,
          peer < 0 ? -1 : topology.members[peer]};
}

}  // namespace

Group::Group(std::shared_ptr<Job> job, std::unique_ptr<BackendInstance> instance,
             const Group* parent)
    : job_(std::move(job)),
      instance_(std::move(instance)),
      companion_(instance_->capabilities().has(COHORT_STREAM_ORDERED)
                     ? std::make_shared<HostCompanion>(
                           *instance_, parent != nullptr ? parent->companion_.get() : nullptr)
                     : nullptr),
      topology_(instance_->topology()),
      capabilities_(instance_->capabilities()),
      pack_limits_(host_instance().capabilities().pack_limits()),
      funnel_(instance_->funnel()),
      host_executor_(host_instance(), job_->settings.checks),
      staged_executor_(*instance_, host_executor_),
      collectives_(identity_of(topology_, CallKind::collective, -1), name_, job_->watchdog,
                   funnel(), async_performer()),
      transfers_by_peer_(2 * static_cast<std::size_t>(topology_.size())) {
  if (capabilities_.polls_transfers()) poller_.emplace(*job_, *instance_);
  if (companion_ == nullptr) return;
  stream_executor_.emplace(*instance_, *companion_, job_->watchdog, job_->launch_order,
                           host_executor_, staged_executor_);
  if (!topology_.is_world()) return;
  job_->device = DeviceRuntime::device_at(job_->accelerator(), capabilities_.device);
  DeviceRuntime(job_->accelerator(), job_->device).make_current();
}

// The way of a call.

void Group::call(Request&& request, const FollowUp* follow_up) {
  require_thread_that_may_wait(request);
  admit(request);
  Executor& executor = executor_for(request);
  const DeviceWork::Ptr device_work = executor.accept(request, true);
  CallQueue& queue = queue_for(request);
  // This thread can advance the pending transfers too, which its peer may be waiting for.
  if (is_polled(request) && !poller_->is_idle()) [[unlikely]]
    return start(executor, request, queue, nullptr)->wait();
  {
    const CallQueue::Turn turn(queue);
    job_->watchdog.activity.count_wait();
    queue.recorder.set_caller(this_thread_id());
    perform(executor, request, queue, device_work.get(), follow_up);
  }
  if (device_work == nullptr) return;
  // After a failure the stream may never get that far, so the wait throws instead.
  if (job_->failure.is_set()) return device_work->wait();
  device_work->order_stream(request.options.stream);
}

PendingCall::Ptr Group::call_async(Request& request) {
  admit(request);
  Executor& executor = executor_for(request);
  DeviceWork::Ptr device_work = executor.accept(request, false);
  return start(executor, request, queue_for(request), std::move(device_work));
}

PendingCall::Ptr Group::start(Executor& executor, Request& request, CallQueue& queue,
                              DeviceWork::Ptr device_work) {
  if (is_polled(request)) {
    if (PendingCall::Ptr call = poller_->try_push(request, queue, shared_from_this())) return call;
  }
  if (!executor.is_in_launch_order(request)) {
    return queue.push(request, std::move(device_work), shared_from_this());
  }
  // Calls must reach a device in the same order on all ranks, also those of different groups. The
  // queues' background threads would race, so this one is enqueued here.
  const CallQueue::Turn turn(queue);
  queue.recorder.set_caller(this_thread_id());
  perform(executor, request, queue, device_work.get(), nullptr);
  return queue.wrap(std::move(device_work), shared_from_this());
}

CallQueue::Perform Group::async_performer() {
  return [this](CallQueue& queue, Request& request, DeviceWork* device_work) {
    queue.recorder.set_caller(0);
    perform(executor_for(request), request, queue, device_work, nullptr);
  };
}

// Every call passes through here, on the thread that has its queue's turn, except a PolledTransfer,
// a send_recv with this rank itself and a batch that the backend takes whole.
void Group::perform(Executor& executor, Request& request, CallQueue& queue, DeviceWork* device_work,
                    const FollowUp* follow_up) {
  job_->failure.check();
  Recorder& recorder = queue.recorder;
  const Seconds timeout = job_->timeout_of(request);
  const RecordedCall recorded(request, timeout, recorder, job_->tracer.get());
  try {
    executor.run(request, {to_nanoseconds(timeout).count(), job_->settings.checks, &recorder,
                           device_work, &queue.sender_file});
    if (follow_up != nullptr) (*follow_up)();
  } catch (const std::exception&) {
    job_->fail_in_call(request, recorder);
  }
}

void Group::require_thread_that_may_wait(const Request& request) const {
  refuse_wait_in_callback();
  if (funnel_ != nullptr && funnel_->refuses_caller()) [[unlikely]]
    throw refusal(request, Funnel::refusal);
}

void Group::admit(Request& request) const {
  validate(request, topology_.rank, topology_.size());
  job_->check();
}

Executor& Group::executor_for(const Request& request) {
  if (stream_executor_ && !request.tag) return *stream_executor_;
  return request.is_on_device() ? static_cast<Executor&>(staged_executor_) : host_executor_;
}

CallQueue& Group::queue_for(const Request& request) {
  if (request.traits().is_collective) return collectives_;
  std::atomic<CallQueue*>& known =
      transfers_by_peer_[(2 * request.peer()) + (request.operation == Operation::recv ? 1 : 0)];
  if (CallQueue* queue = known.load(std::memory_order_acquire)) [[likely]]
    return *queue;
  return *(known = &make_transfer_queue(request));
}

bool Group::is_polled(const Request& request) const {
  return !request.traits().is_collective && poller_ && !request.is_on_device();
}

CallQueue& Group::make_transfer_queue(const Request& request) {
  const int peer = request.peer();
  if (peer == topology_.rank) {
    throw refusal(request, fmt::format("rank {} names itself; only send_recv may do that", peer));
  }
  const std::lock_guard lock(mutex_);
  if (is_closed()) throw_scope_ended();
  const std::pair key(peer, request.operation);
  if (const auto found = transfers_.find(key); found != transfers_.end()) return found->second;
  if (capabilities_.support(request.operation) == Support::unsupported) {
    throw refusal(request,
                  fmt::format("the backend {} has no send and recv", quote(job_->backend.name)));
  }
  const auto kind = request.operation == Operation::send ? CallKind::send : CallKind::recv;
  return transfers_
      .try_emplace(key, identity_of(topology_, kind, peer), name_, job_->watchdog, funnel(),
                   async_performer())
      .first->second;
}

// Calls of several parts.

void Group::run_follow_up(Request&& request) {
  validate(request, topology_.rank, topology_.size());
  host_executor_.run(request, {.timeout_ns = to_nanoseconds(recorder().timeout()).count()});
}

void Group::await_device_calls() {
  if (stream_executor_) {
    const Activity::Waiting waiting(job_->watchdog.activity);
    stream_executor_->await_enqueued();
    for (const std::shared_ptr<Group>& group : job_->subgroups()) {
      if (group->stream_executor_) group->stream_executor_->await_enqueued();
    }
  }
  job_->failure.check();
}

// The end of a group.

void Group::close() noexcept {
  if (before_close_ && !is_closed()) before_close_();
  if (!is_closed()) {
    std::call_once(has_inbox_, [] {});
    if (inbox_ != nullptr) inbox_->close();
  }
  if (closed_.exchange(true)) return;
  const FailureLatch::CaughtInternally caught;
  Close close = finish_calls();
  if (!topology_.is_world()) {
    const bool closes_together = capabilities_.has(COHORT_CLOSES_TOGETHER) ||
                                 (companion_ != nullptr && companion_->closes_together());
    using Instances = std::pair<std::shared_ptr<void>, std::shared_ptr<void>>;
    return job_->departure.close_group(
        std::move(close), std::make_shared<Instances>(std::move(instance_), std::move(companion_)),
        closes_together);
  }
  for (const std::shared_ptr<Group>& group : job_->subgroups()) group->close();
  job_->leave(std::move(close));
  instance_.reset();
  companion_.reset();
  job_->disconnect();
}

// Returns the message that tells the server how many calls this rank has made.
Close Group::finish_calls() noexcept {
  {
    // A thread that is adding a queue finishes first. Later ones find the group closed.
    const std::lock_guard lock(mutex_);
  }
  const Activity::Waiting waiting(job_->watchdog.activity);
  collectives_.close();
  if (poller_) poller_->close();
  Close close{0, topology_.id, topology_.size(), recorder().entered()};
  for (auto& [key, queue] : transfers_) {
    queue.close();
    const int peer = topology_.members[key.first];
    if (close.traffic.empty() || close.traffic.back().peer != peer) close.traffic.push_back({peer});
    Traffic& traffic = close.traffic.back();
    if (key.second == Operation::send) {
      traffic.sent = queue.recorder.entered();
    } else {
      traffic.received = queue.recorder.entered() - (inbox_ ? inbox_->unclaimed(key.first) : 0);
    }
  }
  if (stream_executor_) stream_executor_->close();
  host_executor_.free_scratch();
  return close;
}

void Group::abandon_in_child() noexcept {
  const auto leak = [](const std::shared_ptr<Group>& group) {
    if (group == nullptr) return;
    group->closed_ = true;
    group->leaked_in_child_ = group;
  };
  leak(shared_from_this());
  for (const std::weak_ptr<Group>& group : job_->abandon_in_child()) leak(group.lock());
}

}  // namespace cohort::detail
