// The methods of Group for calls that must advance together: a batch, or the halves of a send_recv.
// A backend that takes batches gets them as one launch. On any other they are async calls, which
// the queues and the TransferPoller run side by side.
#include <algorithm>
#include <array>
#include <list>

#include "call/validation.hpp"
#include "cohort/detail/per_thread.hpp"
#include "group/group.hpp"
#include "group/recorded_call.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

void Group::send_recv(Request&& send, Request&& recv) {
  require_thread_that_may_wait(send);
  admit_pair(send, recv);
  if (try_polling_pair(send, recv)) return;
  finish_blocking(start_send_recv(send, recv, true), send.options.stream);
}

PendingCall::Ptr Group::send_recv_async(Request&& send, Request&& recv) {
  admit_pair(send, recv);
  return start_send_recv(send, recv, false);
}

void Group::batch(std::span<BatchMember> members) {
  if (members.empty()) return job_->check();
  require_thread_that_may_wait(members.front().request);
  finish_blocking(start_batch(members, true), members.front().request.options.stream);
}

PendingCall::Ptr Group::batch_async(std::span<BatchMember> members) {
  return start_batch(members, false);
}

void Group::finish_blocking(PendingCall::Ptr call, void* stream) const {
  if (call != nullptr) stream_executor_ ? call->order_stream(stream) : call->wait();
}

void Group::admit_pair(Request& send, Request& recv) const {
  validate(send, topology_.rank, topology_.size());
  validate(recv, topology_.rank, topology_.size());
  validate_pair(send, recv, topology_.rank);
  job_->check();
}

// Runs a send_recv on this thread alone. Returns false, having done nothing, if the backend cannot
// poll it or other transfers are in its way.
bool Group::try_polling_pair(Request& send, Request& recv) {
  if (!is_polled(send) || funnel_ != nullptr || !poller_->is_idle() ||
      send.peer() == topology_.rank)
    return false;
  CallQueue& sends = queue_for(send);
  CallQueue& receives = queue_for(recv);
  if (!sends.try_take_turn()) return false;
  if (!receives.try_take_turn()) {
    sends.give_up_turn();
    return false;
  }
  job_->watchdog.activity.count_wait();
  const pid_t caller = this_thread_id();
  sends.recorder.set_caller(caller);
  receives.recorder.set_caller(caller);
  PolledTransfer sending(*job_, *instance_, send, sends);
  PolledTransfer receiving(*job_, *instance_, recv, receives);
  // Giving up a turn waits for this core's stores to reach the peer, so the receive starts first.
  const auto advance_both = [&] {
    const bool has_sent = !sending.has_ended() && sending.advance();
    const bool has_received = !receiving.has_ended() && receiving.advance();
    if (has_sent && sending.has_ended()) sends.give_up_turn();
    if (has_received && receiving.has_ended()) receives.give_up_turn();
    return has_sent || has_received;
  };
  advance_both();
  while (!sending.has_ended() || !receiving.has_ended()) instance_->await_transfers(advance_both);
  if (!sending.error() && !receiving.error()) return true;
  if (job_->failure.is_set()) job_->failure.mark_told();
  std::rethrow_exception(sending.error() ? sending.error() : receiving.error());
}

PendingCall::Ptr Group::start_send_recv(Request& send, Request& recv, bool is_blocking) {
  if (send.peer() != topology_.rank) {
    std::array both{BatchMember{send}, BatchMember{recv}};
    return start_together(both, is_blocking);
  }
  DeviceWork::Ptr copying = executor_for(send).copy_locally(send, recv);
  return copying != nullptr ? collectives_.wrap(std::move(copying), shared_from_this()) : nullptr;
}

PendingCall::Ptr Group::start_batch(std::span<BatchMember> members, bool is_blocking) {
  auto& requests = per_thread<std::vector<Request*>>();
  requests.clear();
  for (BatchMember& member : members) requests.push_back(&member.request);
  validate_batch(requests, topology_.rank, topology_.size());
  job_->check();
  return start_together(members, is_blocking);
}

PendingCall::Ptr Group::start_together(std::span<BatchMember> members, bool is_blocking) {
  // Whatever can be refused is refused before any call starts.
  bool has_launch = false;
  for (BatchMember& member : members) {
    Request& request = member.request;
    member.is_in_launch = stream_executor_ && stream_executor_->can_batch(request);
    if (member.is_in_launch && std::exchange(has_launch, true)) {
      stream_executor_->accept_in_batch(request);
    } else {
      member.device_work =
          executor_for(request).accept(request, is_blocking && member.is_in_launch);
    }
  }
  for (BatchMember& member : members) {
    member.queue = &queue_for(member.request);
    if (member.is_in_launch || (!has_launch && &member == members.data())) continue;
    is_polled(member.request) ? poller_->start_background_thread()
                              : member.queue->start_background_thread();
  }

  PendingCall::Ptr all = has_launch ? launch(members) : nullptr;
  for (BatchMember& member : members) {
    if (member.is_in_launch) continue;
    PendingCall::Ptr next = start(executor_for(member.request), member.request, *member.queue,
                                  std::move(member.device_work));
    next->include(std::move(all));
    all = std::move(next);
  }
  return all;
}

PendingCall::Ptr Group::launch(std::span<BatchMember> members) {
  std::vector<const Request*> calls;
  std::vector<Recorder*> recorders;
  std::vector<CallQueue*> queues;
  for (const BatchMember& member : members) {
    if (!member.is_in_launch) continue;
    calls.push_back(&member.request);
    recorders.push_back(&member.queue->recorder);
    queues.push_back(member.queue);
  }
  // Two threads that take turns in one order cannot wait for each other.
  std::ranges::sort(queues);
  queues.erase(std::unique(queues.begin(), queues.end()), queues.end());
  std::list<CallQueue::Turn> turns;
  for (CallQueue* queue : queues) {
    turns.emplace_back(*queue);
    queue->recorder.set_caller(this_thread_id());
  }

  job_->failure.check();
  BatchMember& first = *std::ranges::find_if(members, &BatchMember::is_in_launch);
  const Seconds timeout = job_->timeout_of(first.request);
  std::list<RecordedCall> recorded;
  for (BatchMember& member : members) {
    if (member.is_in_launch)
      recorded.emplace_back(member.request, timeout, member.queue->recorder, job_->tracer.get());
  }
  try {
    stream_executor_->enqueue(
        calls, recorders,
        {.timeout_ns = to_nanoseconds(timeout).count(), .device_work = first.device_work.get()});
  } catch (const std::exception&) {
    job_->fail_in_call(first.request, first.queue->recorder);
  }
  if (first.device_work == nullptr) return nullptr;
  return first.queue->wrap(std::move(first.device_work), shared_from_this());
}

}  // namespace cohort::detail
