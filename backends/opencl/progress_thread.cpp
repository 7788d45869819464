// Waits for each batch's turn on its queue, runs it, and lets the queue go on.
#include "backends/opencl/progress_thread.hpp"

#include <pthread.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/opencl/signals.hpp"

namespace cohort::opencl {
namespace {

// PoCL 3.1 calls no callback for a command that has failed, so a wait also looks this often.
constexpr int event_check_milliseconds = 100;

void CL_CALLBACK wake_thread(cl_event /*event*/, cl_int /*status*/, void* argument) {
  const std::unique_ptr<std::weak_ptr<Wakeup>> weak(static_cast<std::weak_ptr<Wakeup>*>(argument));
  if (const std::shared_ptr<Wakeup> wakeup = weak->lock()) wakeup->wake();
}

}  // namespace

ProgressThread::ProgressThread(Connections connections)
    : messenger_(std::move(connections), *wakeup_, has_failed_) {
  const BlockedSignals blocked;
  thread_ = std::thread([this] { run(); });
}

ProgressThread::~ProgressThread() {
  fail("the backend has been closed");
  {
    const std::lock_guard lock(mutex_);
    is_closing_ = true;
  }
  batches_changed_.notify_all();
  thread_.join();
}

void ProgressThread::submit(const std::shared_ptr<EnqueuedBatch>& batch) {
  {
    const std::lock_guard lock(mutex_);
    batches_.push_back(batch);
  }
  batches_changed_.notify_all();
}

void ProgressThread::fail(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (has_failed_) return;
  cause_ = cause;
  has_failed_ = true;
  wakeup_->wake();
}

void ProgressThread::throw_if_failed() const {
  if (!has_failed_) return;
  const std::lock_guard lock(mutex_);
  throw std::runtime_error(cause_);
}

bool ProgressThread::holds_work_of(const Members& members) const {
  return std::ranges::any_of(batches_,
                             [&](const auto& batch) { return &batch->members() == &members; });
}

bool ProgressThread::has_work_of(const Members& members) const {
  const std::lock_guard lock(mutex_);
  return holds_work_of(members);
}

void ProgressThread::wait_for_work_of(const Members& members) const {
  std::unique_lock lock(mutex_);
  batches_changed_.wait(lock, [&] { return !holds_work_of(members); });
}

// After a failure the connections stay open, so that the peers learn the cause from core and do not
// report a lost connection instead.
void ProgressThread::run() {
  ::pthread_setname_np(::pthread_self(), "cohort-opencl");
  std::vector<std::byte> scratch;
  while (const std::shared_ptr<EnqueuedBatch> batch = next_batch()) {
    bool has_succeeded = false;
    try {
      await(batch->ready());
      run_batch(batch->calls(), batch->members(), messenger_, scratch);
      has_succeeded = true;
    } catch (const std::exception& error) {
      fail(error.what());
    }
    // In one step, so that whoever sees the request end also sees that the work is gone.
    const std::lock_guard lock(mutex_);
    batch->release(has_succeeded);
    batches_.pop_front();
    batches_changed_.notify_all();
  }
}

std::shared_ptr<EnqueuedBatch> ProgressThread::next_batch() {
  std::unique_lock lock(mutex_);
  batches_changed_.wait(lock, [&] { return is_closing_ || !batches_.empty(); });
  return batches_.empty() ? nullptr : batches_.front();
}

// clWaitForEvents could not be aborted.
void ProgressThread::await(const Event& event) const {
  throw_if_failed();
  if (is_complete(event)) return;
  auto* const argument = new std::weak_ptr<Wakeup>(wakeup_);
  const cl_int code = clSetEventCallback(event.get(), CL_COMPLETE, wake_thread, argument);
  if (code != CL_SUCCESS) delete argument;
  check(code, "clSetEventCallback");
  while (!is_complete(event)) {
    wakeup_->wait(event_check_milliseconds);
    throw_if_failed();
  }
}

}  // namespace cohort::opencl
