#include "group/pending_call.hpp"

#include <tuple>
#include <utility>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

thread_local int callbacks_on_stack = 0;

// Runs a wait of the application's. What it throws may be a stored copy of the job's failure.
template <class Wait>
void wait_as_application(Watchdog& watchdog, const Wait& wait) try {
  const Activity::Waiting waiting(watchdog.activity);
  wait();
} catch (...) {
  if (watchdog.failure().is_set()) watchdog.failure().mark_told();
  throw;
}

}  // namespace

void throw_scope_ended() {
  throw Error(
      "this communicator was used after finalize, or after its Parallel scope ended, or after its "
      "elastic job regrouped");
}

void refuse_wait_in_callback() {
  if (callbacks_on_stack == 0) [[likely]]
    return;
  throw Error(
      "a callback of on_completion may not wait or make a blocking call; start an async call "
      "there, or hand the work to another thread");
}

PendingCall::HookNode PendingCall::no_more_hooks;

bool PendingCall::would_block_callback() const noexcept {
  return callbacks_on_stack != 0 &&
         (!is_finished() || (included_ != nullptr && included_->would_block_callback()));
}

bool PendingCall::abandon_if_in_callback() noexcept {
  if (!would_block_callback()) return false;
  watchdog_.report_own_fault(
      "destroyed a pending Work in a callback of on_completion, where it cannot wait; keep it "
      "until the callback has returned");
  return true;
}

void PendingCall::Release::operator()(PendingCall* call) const noexcept {
  // Another thread may have held the driver's mutex at the fork.
  if (call->watchdog_.is_in_forked_child) return;
  if (!call->is_finished()) call->driver_.run_until_finished();
  call->included_ = nullptr;
  call->device_work = nullptr;
  call->error_ = nullptr;
  call->hooks_.store(nullptr, std::memory_order_relaxed);
  call->is_finished_.store(false, std::memory_order_relaxed);
  call->driver_.recycle();
}

// No error is thrown before all host parts have ended, since they use the caller's buffers.
void PendingCall::finish_host_parts() {
  if (watchdog_.is_in_forked_child && (!is_finished() || device_work != nullptr))
    throw_scope_ended();
  if (!is_finished()) driver_.run_until_finished();
  if (included_ != nullptr) included_->finish_host_parts();
  if (error_) std::rethrow_exception(error_);
}

void PendingCall::wait_for_result() {
  finish_host_parts();
  if (device_work != nullptr) device_work->wait();
  if (included_ != nullptr) included_->wait_for_result();
}

void PendingCall::order_result(void* stream) {
  finish_host_parts();
  if (watchdog_.failure().is_set()) return wait_for_result();
  if (device_work != nullptr) device_work->order_stream(stream);
  if (included_ != nullptr) included_->order_result(stream);
}

void PendingCall::wait() {
  wait_as_application(watchdog_, [this] { wait_for_result(); });
}

void PendingCall::order_stream(void* stream) {
  if (would_block_callback()) refuse_wait_in_callback();
  wait_as_application(watchdog_, [this, stream] { order_result(stream); });
}

void PendingCall::wait_without_throwing() noexcept {
  const FailureLatch::CaughtInternally caught;
  try {
    const Activity::Waiting waiting(watchdog_.activity);
    if (std::uncaught_exceptions() != 0) watchdog_.wait_while_unwinding([this] { return done(); });
    wait_for_result();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

bool PendingCall::done() {
  if (watchdog_.is_in_forked_child) return true;
  if (!is_finished()) {
    driver_.poll();
    return false;
  }
  return (device_work == nullptr || device_work->done()) &&
         (included_ == nullptr || included_->done());
}

void PendingCall::on_finish(Hook hook) {
  if (included_ != nullptr) {
    hook = [other = included_.get(), both = std::move(hook)](const std::exception_ptr& first) {
      other->on_finish([first, both](const auto& second) { both(second ? second : first); });
    };
  }
  std::unique_ptr<HookNode> node(new HookNode{std::move(hook), hooks_.load()});
  while (node->next != &no_more_hooks) {
    if (!hooks_.compare_exchange_weak(node->next, node.get())) continue;
    std::ignore = node.release();  // `finish` deletes it.
    return;
  }
  node->run(error_);
}

void PendingCall::call_back(Hook callback) {
  if (watchdog_.is_in_forked_child) throw_scope_ended();
  ++watchdog_.activity.callbacks;
  on_finish([&watchdog = watchdog_, run = std::move(callback)](const std::exception_ptr& error) {
    --watchdog.activity.callbacks;
    ++callbacks_on_stack;
    try {
      run(error);
    } catch (...) {
      watchdog.report_own_fault("threw an exception in a callback of on_completion: " +
                                text_of(std::current_exception()));
    }
    --callbacks_on_stack;
  });
  // No thread may come to wait for it, so the background thread must not count on one.
  if (!is_finished()) wake();
}

void PendingCall::finish(std::exception_ptr error, std::unique_lock<std::mutex>& lock) noexcept {
  error_ = std::move(error);
  if (std::unique_ptr<HookNode> node{hooks_.exchange(&no_more_hooks)}) {
    lock.unlock();
    // The list has the newest hook first.
    HookNode* oldest = nullptr;
    while (node != nullptr) {
      HookNode* const next = std::exchange(node->next, oldest);
      oldest = node.release();
      node.reset(next);
    }
    for (node.reset(oldest); node != nullptr; node.reset(node->next)) node->run(error_);
    lock.lock();
  }
  is_finished_.store(true, std::memory_order_release);
}

}  // namespace cohort::detail
