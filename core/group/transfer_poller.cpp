#include "group/transfer_poller.hpp"

#include <algorithm>
#include <utility>

#include "os/threads.hpp"

namespace cohort::detail {

class TransferPoller::Call final : public PendingCall::Driver {
 public:
  explicit Call(TransferPoller& poller) : pending(*this, poller.job_.watchdog), poller_(poller) {}

  void run_until_finished() override {
    Lock lock = poller_.lock_ahead_of_pollers();
    is_claimed = true;
    poller_.wait_until(lock, [this] { return pending.is_finished(); });
    poller_.hand_over(lock, Standby::site_after_wait(request.options));
  }

  void poll() override {
    Lock lock = poller_.lock_ahead_of_pollers();
    if (poller_.funnel_ != nullptr) return poller_.funnel_->poll_while_waiting(lock);
    poller_.advance_all(lock);
  }

  void wake() noexcept override {
    const Lock lock = poller_.lock_ahead_of_pollers();
    if (!pending.is_finished() && poller_.waiting_threads_ == 0) poller_.standby_.wake();
  }

  void recycle() noexcept override {
    // Dropping the owner may destroy the poller, so that comes after the mutex is released.
    const std::shared_ptr<void> last_owner = std::move(owner);
    Lock lock = poller_.lock_ahead_of_pollers();
    transfer.reset();
    next = std::exchange(poller_.spare_, this);
    if (std::exchange(is_claimed, false)) return;
    poller_.standby_.claim();
    poller_.hand_over(lock, Standby::site_after_wait(request.options));
  }

  Request request{Operation::send, {}};
  std::optional<PolledTransfer> transfer;
  PendingCall pending;
  std::shared_ptr<void> owner;
  Call* next = nullptr;
  bool is_claimed = false;  // A thread has waited for it.

 private:
  TransferPoller& poller_;
};

TransferPoller::TransferPoller(Job& job, const BackendInstance& instance)
    : job_(job),
      instance_(instance),
      funnel_(instance.funnel().get()),
      standby_(job.watchdog.activity) {}

TransferPoller::~TransferPoller() { close(); }

// A polling thread takes the mutex again as soon as it has released it, which would starve others.
TransferPoller::Lock TransferPoller::lock_ahead_of_pollers() {
  Lock lock(mutex_, std::try_to_lock);
  if (lock) return lock;
  ++threads_at_mutex_;
  lock.lock();
  --threads_at_mutex_;
  return lock;
}

TransferPoller::Lock TransferPoller::lock_to_poll() {
  while (threads_at_mutex_.load(std::memory_order_relaxed) != 0) std::this_thread::yield();
  return Lock(mutex_);
}

PendingCall::Ptr TransferPoller::try_push(const Request& request, CallQueue& queue,
                                          const std::shared_ptr<void>& owner) {
  Lock lock = lock_ahead_of_pollers();
  ensure_thread();
  if (spare_ == nullptr) spare_ = all_calls_.emplace_back(std::make_unique<Call>(*this)).get();
  if (lines_.size() == lines_.capacity()) lines_.reserve((2 * lines_.size()) + 2);
  const auto line = std::ranges::find(lines_, &queue, &Line::queue);
  const bool is_first = line == lines_.end();
  if (is_first ? !queue.try_take_turn() : queue.has_waiting_calls()) return nullptr;

  Call& call = *std::exchange(spare_, spare_->next);
  call.request = request;
  call.transfer.emplace(job_, instance_, call.request, queue);
  call.owner = owner;
  call.next = nullptr;
  if (is_first) {
    queue.recorder.set_caller(0);
    lines_.push_back({&queue, &call, &call});
    is_idle_.store(false, std::memory_order_relaxed);
    // A small send often ends here.
    if (funnel_ == nullptr && !is_running_hooks_) advance_line(lock, lines_.size() - 1);
  } else {
    line->last = line->last->next = &call;
  }
  hand_over(lock, Standby::site_of(request.options));
  return PendingCall::Ptr(&call.pending);
}

void TransferPoller::start_background_thread() {
  const Lock lock = lock_ahead_of_pollers();
  ensure_thread();
}

void TransferPoller::ensure_thread() {
  if (is_closed_) throw_scope_ended();
  if (!thread_.joinable()) thread_ = start_thread("cohort-poll", [this] { work(); });
}

// Leaves the calls that remain to the background thread. It may release the lock.
void TransferPoller::hand_over(Lock& lock, std::size_t site) noexcept {
  if (lines_.empty() || waiting_threads_ != 0) return;
  if (funnel_ != nullptr) return standby_.wake();
  standby_.offer(lock, site);
}

// Both return false only if nothing can advance until another rank acts.
bool TransferPoller::advance_all(Lock& lock) noexcept {
  if (is_running_hooks_) return true;
  bool has_advanced = false;
  // Backwards, since the last line takes the place of one that ends.
  for (std::size_t index = lines_.size(); index-- != 0;)
    has_advanced = advance_line(lock, index) || has_advanced;
  return has_advanced;
}

bool TransferPoller::advance_line(Lock& lock, std::size_t index) noexcept {
  Call& call = *lines_[index].first;
  const bool has_advanced = call.transfer->advance();
  if (!call.transfer->has_ended()) return has_advanced;
  is_running_hooks_ = true;
  call.pending.finish(call.transfer->error(), lock);
  is_running_hooks_ = false;
  Line& line = lines_[index];
  line.first = call.next;
  if (line.first != nullptr) return true;
  line.queue->give_up_turn();
  line = lines_.back();
  lines_.pop_back();
  is_idle_.store(lines_.empty(), std::memory_order_relaxed);
  return true;
}

template <class Condition>
void TransferPoller::poll_until(Lock& lock, Condition condition) noexcept {
  while (!condition()) {
    lock.unlock();
    instance_.await_transfers([&] {
      Lock again = lock_to_poll();
      return condition() || advance_all(again);
    });
    lock = lock_to_poll();
  }
}

// For one of the application's threads.
template <class Condition>
void TransferPoller::wait_until(Lock& lock, Condition condition) noexcept {
  standby_.claim();
  if (funnel_ != nullptr) {
    while (!condition()) funnel_->poll_while_waiting(lock);
    return;
  }
  ++waiting_threads_;
  poll_until(lock, condition);
  --waiting_threads_;
}

// The background thread may not call this backend, so it has the waiting threads poll for it.
void TransferPoller::poll_through_funnel(Lock& lock) noexcept {
  funnel_->await_poller(lock);
  bool are_small = false;
  const auto poll = [&] {
    Lock again = lock_to_poll();
    advance_all(again);
    are_small = std::ranges::all_of(lines_, [](const Line& line) {
      return line.first->transfer->pending_bytes() <= Funnel::small_bytes;
    });
    return lines_.empty();
  };
  lock.unlock();
  try {
    funnel_->run(std::ref(poll), are_small);
  } catch (const std::exception&) {
    // The job failed before any call began, so each now ends without reaching the backend.
    while (!poll()) std::this_thread::yield();
  }
  lock.lock();
}

void TransferPoller::work() noexcept {
  Lock lock(mutex_);
  const auto has_work = [this] { return !lines_.empty() && waiting_threads_ == 0; };
  while (!is_closed_ || has_work()) {
    if (!has_work()) {
      standby_.sleep(lock, has_work);
    } else if (funnel_ != nullptr) {
      poll_through_funnel(lock);
    } else {
      poll_until(lock, [&] { return !has_work(); });
    }
  }
}

void TransferPoller::close() noexcept {
  Lock lock = lock_ahead_of_pollers();
  is_closed_ = true;
  wait_until(lock, [this] { return lines_.empty(); });
  std::thread background = std::move(thread_);
  standby_.wake();
  lock.unlock();
  if (background.joinable()) background.join();
}

}  // namespace cohort::detail
