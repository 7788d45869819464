// The methods of Group for messages with tags. They use the same queues as other transfers. A send
// differs only in its envelope, and receives go through the Inbox.
#include "call/description.hpp"
#include "call/validation.hpp"
#include "group/group.hpp"

namespace cohort::detail {

PendingCall::Ptr Group::send_tagged(Request&& request, bool is_blocking) {
  if (is_blocking) require_thread_that_may_wait(request);
  admit(request);
  // Whatever can be refused is refused before the receiver hears of the message.
  static_cast<void>(queue_for(request));
  job_->control.doorbells.announce(topology_.id, topology_.members[request.peer()]);
  if (!is_blocking) return call_async(request);
  call(Request(request));
  return nullptr;
}

PendingCall::Ptr Group::recv_tagged(Request&& request, int* sender, bool is_blocking) {
  if (is_blocking) require_thread_that_may_wait(request);
  admit(request);
  // This refuses a backend that has no transfers.
  Request directed = request;
  if (request.peer() == any_source) directed.root = topology_.rank == 0 ? 1 : 0;
  static_cast<void>(queue_for(directed));
  return inbox().post(request, sender, shared_from_this());
}

Inbox& Group::inbox() {
  std::call_once(has_inbox_, [this] {
    inbox_ = std::make_unique<Inbox>(*job_, topology_, funnel(),
                                     [this](Request& read) { return start_reading(read); });
  });
  if (inbox_ == nullptr) throw_scope_ended();
  return *inbox_;
}

// The call does not own this group, which owns the inbox that holds the call.
PendingCall::Ptr Group::start_reading(Request& request) {
  validate(request, topology_.rank, topology_.size());
  CallQueue& queue = queue_for(request);
  queue.recorder.set_labeller(
      [read = queue.recorder.entered() + 1, tag = request.tag.value_or(0)](std::uint64_t call) {
        return call == read ? name_tag(tag) : "";
      });
  if (is_polled(request)) {
    if (PendingCall::Ptr call = poller_->try_push(request, queue, nullptr)) return call;
  }
  return queue.push(request, nullptr, nullptr);
}

}  // namespace cohort::detail
