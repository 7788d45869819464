#include "group/lane.hpp"

#include "os/system.hpp"

namespace cohort {

Work& Work::operator=(Work&& other) noexcept {
  const Work previous(std::exchange(completion_, std::exchange(other.completion_, nullptr)));
  return *this;
}

Work::~Work() {
  if (completion_ == nullptr) return;
  const detail::Job::Unseen unseen;
  try {
    const detail::Activity::Waiting waiting(completion_->job().activity);
    if (std::uncaught_exceptions() != 0)
      completion_->job().wait_while_unwinding([&] { return completion_->done(); });
    completion_->wait();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the job keeps its failure for the next call.
  }
  completion_->release();
}

void Work::wait() {
  const auto release = [](detail::Completion* completion) { completion->release(); };
  const std::unique_ptr<detail::Completion, decltype(release)> completion(
      std::exchange(completion_, nullptr), release);
  if (completion == nullptr) return;
  const detail::Activity::Waiting waiting(completion->job().activity);
  completion->job().hand_over([&] { completion->wait(); });
}

bool Work::done() const { return completion_ == nullptr || completion_->done(); }

void Work::order_stream(void* stream) {
  if (completion_ == nullptr) return;
  const detail::Activity::Waiting waiting(completion_->job().activity);
  completion_->job().hand_over([&] { completion_->order_stream(stream); });
}

namespace detail {

void throw_scope_ended() {
  throw Error("this communicator was used after finalize, or after its Parallel scope ended");
}

void Lane::Task::wait() {
  {
    Lock lock(lane_.mutex_);
    lane_.help_until(lock, [&] { return finished_; });
  }
  if (partner_ != nullptr) partner_->wait();
  if (error_) std::rethrow_exception(error_);
}

bool Lane::Task::done() {
  if (Lock lock(lane_.mutex_); !finished_) {
    if (lane_.funnel_ != nullptr) lane_.funnel_->serve(lock);
    return false;
  }
  return partner_ == nullptr || partner_->done();
}

void Lane::Task::release() noexcept {
  if (partner_ != nullptr) std::exchange(partner_, nullptr)->release();
  // Dropping the owner may destroy the lane, so it goes after the lock.
  const std::shared_ptr<void> owner = std::move(owner_);
  const Lock lock(lane_.mutex_);
  error_ = nullptr;
  next_ = std::exchange(lane_.spare_, this);
}

void Lane::run(Request& request) {
  if (unsigned idle = 0; !gate_.compare_exchange_strong(idle, passing, std::memory_order_acquire)) {
    Lock lock(mutex_);
    Task* task = push(request);
    Work queued = task->handle();
    {
      // Without a gap in which the worker could take the call: making a group calls the backend
      // directly, which a funnel forbids to the worker.
      const Activity::Waiting waiting(job_.activity);
      help_until(lock, [&] { return task->finished_; });
    }
    lock.unlock();
    return queued.wait();
  }
  const auto leave = [](Lane* lane) {
    if (unsigned alone = passing;
        lane->gate_.compare_exchange_strong(alone, 0, std::memory_order_release))
      return;
    const Lock lock(lane->mutex_);
    lane->gate_ = shut;
    lane->become_idle();
  };
  const std::unique_ptr<Lane, decltype(leave)> running(this, leave);
  perform_(request);
}

void Lane::shut_gate() noexcept {
  if (gate_.fetch_or(shut) == passing) busy_ = true;
}

Lane::Task* Lane::enqueue(const Request& request, std::shared_ptr<void> owner) {
  Lock lock(mutex_);
  if (!worker_.joinable() && !closed_) worker_ = start_thread("cohort-async", [this] { work(); });
  Task* task = push(request);
  task->owner_ = std::move(owner);
  const bool is_idle = !busy_;
  lock.unlock();
  if (is_idle) has_work_.notify_one();
  return task;
}

Lane::Task* Lane::push(const Request& request) {
  if (closed_) throw_scope_ended();
  if (spare_ == nullptr) spare_ = tasks_.emplace_back(std::make_unique<Task>(*this)).get();
  Task* task = spare_;
  task->in_counts_.assign(request.in_counts.begin(), request.in_counts.end());
  task->out_counts_.assign(request.out_counts.begin(), request.out_counts.end());
  task->list_.assign(request.list.begin(), request.list.end());
  task->request_ = request;
  task->request_.is_queued = true;
  task->request_.in_counts = task->in_counts_;
  task->request_.out_counts = task->out_counts_;
  task->request_.list = task->list_;
  task->finished_ = false;
  shut_gate();
  spare_ = std::exchange(task->next_, nullptr);
  (first_ == nullptr ? first_ : last_->next_) = task;
  last_ = task;
  return task;
}

void Lane::run_next(Lock& lock) noexcept {
  Task& task = *std::exchange(first_, first_->next_);
  busy_ = true;
  lock.unlock();
  try {
    const Job::Unseen unseen;
    perform_(task.request_);
  } catch (...) {
    task.error_ = std::current_exception();
  }
  lock.lock();
  task.finished_ = true;
  become_idle();
}

void Lane::become_idle() noexcept {
  busy_ = false;
  if (first_ == nullptr && !closed_) gate_ = 0;
  if (helpers_ != 0) {
    progressed_.notify_all();
  } else if (first_ != nullptr) {
    has_work_.notify_one();
  }
}

template <class Condition>
void Lane::help_until(Lock& lock, Condition condition) noexcept {
  ++helpers_;
  while (!condition()) {
    if (!busy_ && first_ != nullptr) {
      run_next(lock);
    } else if (funnel_ != nullptr) {
      funnel_->serve(lock);
    } else {
      progressed_.wait(lock);
    }
  }
  if (--helpers_ == 0 && !busy_ && first_ != nullptr) has_work_.notify_one();
}

// It stands back while another thread is waiting, since that one has nothing better to do.
void Lane::work() noexcept {
  Lock lock(mutex_);
  const auto has_call = [&] { return !busy_ && first_ != nullptr && helpers_ == 0; };
  while (true) {
    has_work_.wait(lock, [&] { return closed_ || has_call(); });
    if (!closed_ && funnel_ != nullptr) funnel_->await_server(lock);
    if (closed_) return;
    if (has_call()) run_next(lock);
  }
}

void Lane::close() noexcept {
  Lock lock(mutex_);
  closed_ = true;
  shut_gate();
  help_until(lock, [&] { return !busy_ && first_ == nullptr; });
  std::thread worker = std::move(worker_);
  lock.unlock();
  has_work_.notify_one();
  if (funnel_ != nullptr) funnel_->wake();
  if (worker.joinable()) worker.join();
}

}  // namespace detail
}  // namespace cohort
