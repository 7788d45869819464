#include "group/inbox.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "call/buffers.hpp"
#include "call/description.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

std::vector<int> other_members(const Topology& topology) {
  std::vector<int> others = topology.members;
  others.erase(others.begin() + topology.rank);
  return others;
}

// Makes `failure` the job's unless it has one, and returns what its calls throw.
std::exception_ptr failure_after(Job& job, const Failure& failure) noexcept try {
  const FailureLatch::CaughtInternally caught;
  job.failure.check();
  job.watchdog.fail(failure);
} catch (...) {
  return std::current_exception();
}

}  // namespace

class Inbox::Receive final : public PendingCall::Driver {
 public:
  Receive(Inbox& inbox, const Request& made, int* its_sender, std::shared_ptr<void> owner)
      : request(made),
        sender(its_sender),
        pending(*this, inbox.job_.watchdog),
        inbox_(inbox),
        owner_(std::move(owner)) {}

  void run_until_finished() override {
    Lock lock(inbox_.mutex_);
    inbox_.wait_until(lock, request.peer(), [this] { return pending.is_finished(); });
  }

  void poll() override {
    Lock lock(inbox_.mutex_);
    inbox_.funnel_ != nullptr ? inbox_.funnel_->poll_while_waiting(lock) : lock.unlock();
    std::this_thread::yield();
  }

  void recycle() noexcept override {
    // The thread that has finished this call may still hold the mutex.
    inbox_.mutex_.lock();
    inbox_.mutex_.unlock();
    delete this;
  }

  [[nodiscard]] bool takes(int peer, int tag) const {
    return request.tag == tag && (request.peer() == peer || request.peer() == any_source);
  }

  Request request;
  int* sender;
  PendingCall pending;

 private:
  Inbox& inbox_;
  std::shared_ptr<void> owner_;
};

Inbox::Inbox(Job& job, const Topology& topology, Funnel* funnel, StartRead start_read)
    : job_(job),
      topology_(topology),
      funnel_(funnel),
      start_read_(std::move(start_read)),
      any_source_({CallKind::recv_any, topology.id, other_members(topology)}) {
  any_source_.set_timed_by_waits(true);
}

PendingCall::Ptr Inbox::post(const Request& request, int* sender, std::shared_ptr<void> owner) {
  Lock lock(mutex_);
  if (is_closed_) throw_scope_ended();
  // While this counts, `close` waits.
  ++unfinished_;
  if (request.peer() == any_source) {
    lock.unlock();
    try {
      std::call_once(listens_, [this] { listen_for_doorbell(); });
    } catch (...) {
      lock.lock();
      --unfinished_;
      throw;
    }
    lock.lock();
  }
  Receive& receive = *new Receive(*this, request, sender, std::move(owner));
  const auto is_wanted = [&](const Message& early) { return receive.takes(early.peer, early.tag); };
  if (const auto found = std::ranges::find_if(early_, is_wanted); found != early_.end()) {
    const Message message = std::move(*found);
    early_.erase(found);
    deliver(lock, receive, message);
  } else {
    posted_.push_back(&receive);
    show_wait_for_any_source();
    start_reads(lock);
  }
  return PendingCall::Ptr(&receive.pending);
}

// Matching.

Inbox::Receive* Inbox::take_receive_for(int peer, int tag) {
  const auto found =
      std::ranges::find_if(posted_, [&](const Receive* each) { return each->takes(peer, tag); });
  if (found == posted_.end()) return nullptr;
  Receive* receive = *found;
  posted_.erase(found);
  show_wait_for_any_source();
  return receive;
}

std::optional<MismatchError> Inbox::compare(const Message& message, const Receive& receive) const {
  const Buffer& out = receive.request.out;
  if (message.count == out.count() && message.type == out.type()) return std::nullopt;
  const int sender = topology_.members[message.peer];
  return MismatchError(
      fmt::format(
          "a message with the tag {} differs between ranks: rank {} passed {} {} to send at "
          "{}, rank {} passed {} {} to recv at {}",
          message.tag, sender, message.count, name_of(message.type), message.call_site,
          topology_.members[topology_.rank], out.count(), name_of(out.type()),
          name_call_site(receive.request.options)),
      sender);
}

Buffer Inbox::place(int peer, const Header& header) {
  const Lock lock(mutex_);
  Peer& from = peers_.at(peer);
  from.receive = take_receive_for(peer, header.tag);
  if (from.receive != nullptr) {
    const Buffer& out = from.receive->request.out;
    if (header.count == out.count() && header.type == out.type()) return out;
  }
  Message message{peer, header.tag, header.count, header.type,
                  fmt::format("{}:{}", header.file, header.line)};
  if (from.receive != nullptr) throw compare(message, *from.receive).value();
  message.bytes.reset(new std::byte[header.count * size_of(header.type)]);
  return {from.early.emplace(std::move(message)).bytes.get(), header.count, header.type};
}

void Inbox::deliver(Lock& lock, Receive& receive, const Message& message) noexcept {
  lock.unlock();
  std::exception_ptr error;
  if (const auto mismatch = compare(message, receive)) {
    error = failure_after(job_, {Failure::Kind::mismatch, mismatch->rank(),
                                 text_of(std::make_exception_ptr(*mismatch))});
  } else {
    copy({message.bytes.get(), message.count, message.type}, receive.request.out);
  }
  lock.lock();
  complete(lock, receive, message.peer, std::move(error));
}

void Inbox::complete(Lock& lock, Receive& receive, int peer, std::exception_ptr error) noexcept {
  if (!error && receive.sender != nullptr) *receive.sender = peer;
  receive.pending.finish(std::move(error), lock);
  --unfinished_;
  changed_.notify_all();
}

void Inbox::fail_posted(Lock& lock, const std::exception_ptr& error) noexcept {
  const std::list<Receive*> failed = std::exchange(posted_, {});
  show_wait_for_any_source();
  for (Receive* receive : failed) complete(lock, *receive, any_source, error);
}

// Reading.

// A read takes the timeout and the call site of the receive for which it begins.
std::optional<Request> Inbox::choose_read() {
  const auto read_for = [this](const Receive& receive, int peer) {
    Request read = receive.request;
    read.in = read.out = {};
    read.root = peer;
    read.sink = this;
    return read;
  };
  const Receive* oldest_for_any = nullptr;
  std::ptrdiff_t wanted = 0;
  for (const Receive* receive : posted_) {
    const int source = receive->request.peer();
    if (source != any_source && !peers_[source].is_reading) return read_for(*receive, source);
    if (source == any_source && wanted++ == 0) oldest_for_any = receive;
  }
  if (wanted == 0) return std::nullopt;

  // More reads than receives would only fill the memory. The peers take turns.
  int next = -1;
  for (const auto& [rank, peer] : peers_) {
    const bool has_message_in_read = peer.is_reading && peer.announced >= peer.reads;
    if (has_message_in_read && peer.receive == nullptr) --wanted;
    if (peer.is_reading || peer.announced <= peer.reads) continue;
    if (next < 0 || (next <= last_served_ && rank > last_served_)) next = rank;
  }
  if (wanted <= 0 || next < 0) return std::nullopt;
  last_served_ = next;
  return read_for(*oldest_for_any, next);
}

void Inbox::start_reads(Lock& lock) noexcept {
  ++unfinished_;
  if (job_.failure.is_failing()) {
    lock.unlock();
    const std::exception_ptr error = failure_after(job_, {});
    lock.lock();
    fail_posted(lock, error);
  }
  while (auto request = choose_read()) start_read(lock, *request);
  // Releasing a call takes its queue's mutex, under which `place` takes this one.
  std::list<Read> ended;
  for (auto read = reads_.begin(); read != reads_.end();) {
    const auto candidate = read++;
    if ((*candidate)->is_finished()) ended.splice(ended.end(), reads_, candidate);
  }
  lock.unlock();
  ended.clear();
  lock.lock();
  --unfinished_;
  changed_.notify_all();
}

void Inbox::start_read(Lock& lock, Request& request) noexcept {
  const int rank = request.peer();
  Peer& peer = peers_.at(rank);
  peer.is_reading = true;
  ++peer.reads;
  ++unfinished_;
  lock.unlock();
  Read read;
  try {
    read = start_read_(request);
  } catch (...) {
    const std::exception_ptr error = failure_after(
        job_, {Failure::Kind::other, job_.placement.rank, text_of(std::current_exception())});
    lock.lock();
    return end_read(lock, rank, error);
  }
  // A hook that ran at once would start the next read from in here, as deep as there are messages.
  if (read->is_finished()) {
    const std::exception_ptr error = read->error();
    read = nullptr;
    lock.lock();
    return end_read(lock, rank, error);
  }
  lock.lock();
  peer.read = reads_.emplace_back(read);
  changed_.notify_all();
  const bool has_no_waiter = shown_ != nullptr;
  lock.unlock();
  read->on_finish([this, rank](const std::exception_ptr& error) {
    Lock again(mutex_);
    end_read(again, rank, error);
    start_reads(again);
  });
  if (has_no_waiter) read->wake();
  read = nullptr;
  lock.lock();
}

// The next read begins only after this, so a thread that waits for the receive never takes it up.
void Inbox::end_read(Lock& lock, int rank, const std::exception_ptr& error) noexcept {
  Peer& peer = peers_.at(rank);
  if (peer.receive != nullptr) complete(lock, *peer.receive, rank, error);
  if (error) {
    fail_posted(lock, error);
  } else if (peer.early) {
    // Its receive may have come while it was being read.
    peer.receive = take_receive_for(rank, peer.early->tag);
    if (peer.receive != nullptr) {
      deliver(lock, *peer.receive, *peer.early);
    } else {
      early_.push_back(std::move(*peer.early));
    }
  }
  peer = {.announced = peer.announced, .reads = peer.reads};
  --unfinished_;
  changed_.notify_all();
}

// Waiting.

// A thread that waits for a read runs it itself, which is quicker than being woken.
template <class Condition>
void Inbox::wait_until(Lock& lock, int source, Condition condition) noexcept {
  while (!condition()) {
    Read read = source != any_source ? peers_[source].read.lock() : nullptr;
    if (read != nullptr) {
      lock.unlock();
      read->is_finished() ? std::this_thread::yield() : read->wait_without_throwing();
      read = nullptr;
      lock.lock();
    } else if (funnel_ != nullptr) {
      funnel_->poll_while_waiting(lock);
    } else {
      changed_.wait(lock);
    }
  }
}

void Inbox::show_wait_for_any_source() noexcept {
  const auto found = std::ranges::find(posted_, any_source,
                                       [](const Receive* each) { return each->request.peer(); });
  Receive* oldest = found != posted_.end() ? *found : nullptr;
  if (oldest == std::exchange(shown_, oldest)) return;
  any_source_.finish();
  if (oldest == nullptr) return;
  Request& request = oldest->request;
  shown_tag_ = request.tag.value_or(0);
  any_source_.enter(request.signature, request.options, job_.timeout_of(request));
}

void Inbox::listen_for_doorbell() {
  const auto wake_doorman = [this] {
    has_news_ = true;
    rung_.notify_one();
  };
  doorman_ = start_thread("cohort-inbox", [this] { serve_doorbell(); });
  any_source_.set_labeller([this](std::uint64_t /*call*/) { return name_tag(shown_tag_); });
  watched_ = job_.watchdog.watch(any_source_);
  woken_by_failure_ = job_.failure.on_failure([this, wake_doorman] {
    const Lock lock(mutex_);
    wake_doorman();
  });
  job_.control.doorbells.listen(topology_.id, other_members(topology_),
                                [this, wake_doorman](int member, std::uint64_t count) {
                                  const Lock lock(mutex_);
                                  const auto rank = std::ranges::find(topology_.members, member) -
                                                    topology_.members.begin();
                                  peers_[static_cast<int>(rank)].announced = count;
                                  if (shown_ != nullptr) wake_doorman();
                                });
}

// The client's thread hears the rings, but may not start a call, whose failure would wait for it.
void Inbox::serve_doorbell() noexcept {
  Lock lock(mutex_);
  while (true) {
    rung_.wait(lock, [this] { return has_news_ || has_ended_; });
    if (has_ended_) return;
    has_news_ = false;
    start_reads(lock);
  }
}

void Inbox::close() noexcept {
  const Activity::Waiting waiting(job_.watchdog.activity);
  Lock lock(mutex_);
  is_closed_ = true;
  wait_until(lock, any_source, [this] { return unfinished_ == 0; });
  if (std::exchange(has_ended_, true)) return;
  rung_.notify_one();
  lock.unlock();
  job_.control.doorbells.stop_listening(topology_.id);
  woken_by_failure_ = watched_ = nullptr;
  if (doorman_.joinable()) doorman_.join();
}

std::size_t Inbox::unclaimed(int peer) {
  const Lock lock(mutex_);
  return std::ranges::count(early_, peer, &Message::peer);
}

}  // namespace cohort::detail
