#include "group/call_queue.hpp"

#include <utility>

#include "os/threads.hpp"

namespace cohort::detail {

class CallQueue::AsyncCall final : public PendingCall::Driver {
 public:
  explicit AsyncCall(CallQueue& queue) : pending(*this, queue.watchdog_), queue_(queue) {}

  void run_until_finished() override {
    Lock lock(queue_.mutex_);
    is_claimed = true;
    queue_.run_calls_until(lock, [this] { return pending.is_finished(); });
    queue_.hand_over(lock, Standby::site_after_wait(request.get().options));
  }

  void poll() override {
    // A thread that polls in a loop would keep the background thread off its core.
    if (queue_.funnel_ == nullptr && !queue_.is_offered_) return std::this_thread::yield();
    Lock lock(queue_.mutex_);
    if (queue_.funnel_ != nullptr) return queue_.funnel_->poll_while_waiting(lock);
    lock.unlock();
    wake();
  }

  void wake() noexcept override {
    if (!queue_.is_offered_) return;
    const Lock lock(queue_.mutex_);
    queue_.is_offered_ = false;
    queue_.standby_.distrust();
    queue_.standby_.wake();
  }

  void recycle() noexcept override {
    // Dropping the owner may destroy the queue, so that comes after the mutex is released.
    const std::shared_ptr<void> last_owner = std::move(owner);
    Lock lock(queue_.mutex_);
    node.next = std::exchange(queue_.spare_, &node);
    if (std::exchange(is_claimed, false)) return;
    queue_.standby_.claim();
    queue_.hand_over(lock, Standby::site_after_wait(request.get().options));
  }

  Node node{this};
  StoredRequest request;
  PendingCall pending;
  std::shared_ptr<void> owner;
  bool is_claimed = false;  // A thread has waited for it.

 private:
  CallQueue& queue_;
};

CallQueue::CallQueue(CallWait identity, const GroupName& name, Watchdog& watchdog, Funnel* funnel,
                     Perform perform)
    : recorder(std::move(identity), &name),
      watchdog_(watchdog),
      watched_(watchdog.watch(recorder)),
      funnel_(funnel),
      perform_(std::move(perform)),
      standby_(watchdog.activity) {}

CallQueue::~CallQueue() { close(); }

void CallQueue::wait_for_turn() {
  refuse_wait_in_callback();
  const Activity::Waiting waiting(watchdog_.activity);
  Lock lock(mutex_);
  if (is_closed_) throw_scope_ended();
  Node turn;
  append(turn);
  run_calls_until(lock, [&] { return !is_running_ && first_ == &turn; });
  first_ = turn.next;
  last_ = first_ != nullptr ? last_ : nullptr;
  is_running_ = true;
}

void CallQueue::end_turn() noexcept {
  const Lock lock(mutex_);
  gate_ = needs_mutex;
  become_idle();
  if (waiting_threads_ == 0 && first_ != nullptr) standby_.wake();
}

PendingCall::Ptr CallQueue::push(const Request& request, DeviceWork::Ptr device_work,
                                 std::shared_ptr<void> owner) {
  Lock lock(mutex_);
  ensure_thread();
  AsyncCall& call = take_spare(std::move(device_work), std::move(owner));
  call.request.assign(request);
  append(call.node);
  hand_over(lock, Standby::site_of(request.options));
  return PendingCall::Ptr(&call.pending);
}

PendingCall::Ptr CallQueue::wrap(DeviceWork::Ptr device_work, std::shared_ptr<void> owner) {
  Lock lock(mutex_);
  AsyncCall& call = take_spare(std::move(device_work), std::move(owner));
  call.pending.finish(nullptr, lock);
  return PendingCall::Ptr(&call.pending);
}

void CallQueue::start_background_thread() {
  const Lock lock(mutex_);
  ensure_thread();
}

void CallQueue::ensure_thread() {
  if (is_closed_) throw_scope_ended();
  if (!thread_.joinable()) thread_ = start_thread("cohort-async", [this] { work(); });
}

CallQueue::AsyncCall& CallQueue::take_spare(DeviceWork::Ptr device_work,
                                            std::shared_ptr<void> owner) {
  if (spare_ == nullptr)
    spare_ = &all_calls_.emplace_back(std::make_unique<AsyncCall>(*this))->node;
  AsyncCall& call = *std::exchange(spare_, spare_->next)->call;
  call.pending.device_work = std::move(device_work);
  call.owner = std::move(owner);
  return call;
}

void CallQueue::require_mutex() noexcept {
  if (gate_.fetch_or(needs_mutex) == in_use) is_running_ = true;
}

void CallQueue::append(Node& node) noexcept {
  require_mutex();
  node.next = nullptr;
  (first_ == nullptr ? first_ : last_->next) = &node;
  last_ = &node;
}

bool CallQueue::can_run_async_call() const noexcept {
  return !is_running_ && first_ != nullptr && first_->call != nullptr;
}

void CallQueue::run_next(Lock& lock) noexcept {
  AsyncCall& call = *std::exchange(first_, first_->next)->call;
  is_running_ = true;
  lock.unlock();
  std::exception_ptr error;
  try {
    const FailureLatch::CaughtInternally caught;
    perform_(*this, call.request.get(), call.pending.device_work.get());
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  call.pending.finish(std::move(error), lock);
  become_idle();
}

void CallQueue::become_idle() noexcept {
  is_running_ = false;
  if (first_ == nullptr && !is_closed_) gate_ = 0;
  if (waiting_threads_ != 0) call_ended_.notify_all();
}

// Leaves the queued calls to the background thread, unless another thread will run them. It may
// release the lock.
void CallQueue::hand_over(Lock& lock, std::size_t site) noexcept {
  if (waiting_threads_ != 0 || !can_run_async_call()) return;
  // A thread that waits for a transfer often needs another queue's to advance too.
  if (funnel_ != nullptr || recorder.identity().kind != CallKind::collective)
    return standby_.wake();
  is_offered_.store(standby_.offer(lock, site), std::memory_order_relaxed);
}

template <class Condition>
void CallQueue::run_calls_until(Lock& lock, Condition condition) noexcept {
  standby_.claim();
  ++waiting_threads_;
  while (!condition()) {
    if (can_run_async_call()) {
      run_next(lock);
    } else if (funnel_ != nullptr) {
      funnel_->poll_while_waiting(lock);
    } else {
      call_ended_.wait(lock);
    }
  }
  --waiting_threads_;
}

// The background thread leaves the calls to any thread that is waiting, which needs no wake-up to
// run them.
void CallQueue::work() noexcept {
  Lock lock(mutex_);
  const auto has_call = [&] { return can_run_async_call() && waiting_threads_ == 0; };
  while (true) {
    while (!is_closed_ && !has_call()) standby_.sleep(lock, has_call);
    if (!is_closed_ && funnel_ != nullptr) funnel_->await_poller(lock);
    if (is_closed_) return;
    if (has_call()) run_next(lock);
  }
}

void CallQueue::close() noexcept {
  Lock lock(mutex_);
  is_closed_ = true;
  require_mutex();
  run_calls_until(lock, [&] { return !is_running_ && first_ == nullptr; });
  std::thread background = std::move(thread_);
  standby_.wake();
  lock.unlock();
  if (funnel_ != nullptr) funnel_->wake();
  if (background.joinable()) background.join();
}

}  // namespace cohort::detail
