#include "training/scheduler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "call/description.hpp"
#include "cohort/detail/replicas.hpp"
#include "cohort/info.hpp"
#include "group/access.hpp"
#include "os/records.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"
#include "training/joining.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// The background thread waits this long after a submission, so that a burst shares one round.
constexpr auto burst_time = 500us;

// While the ranks hold different tensors, rounds achieve nothing. The pause between them then
// grows.
constexpr auto shortest_backoff = 50us;
constexpr auto longest_round_backoff = 4ms;

constexpr std::size_t default_fusion_bytes = 128U << 20U;
constexpr std::size_t most_names_shown = 5;

// The flags that each rank brings to a round. The result has those that all ranks have set.
constexpr std::uint64_t is_unchanged = 1;  // The rank has not submitted or joined since the last.
constexpr std::uint64_t is_waiting = 2;    // One of its threads is blocked on the outcome.

Failure failure_from(const std::exception_ptr& error, int this_rank) try {
  std::rethrow_exception(error);
} catch (const MismatchError& cause) {
  return {Failure::Kind::mismatch, cause.rank(), text_of(error)};
} catch (const RankLeftEarly& cause) {
  return {Failure::Kind::left_early, cause.rank(), text_of(error)};
} catch (const TimeoutError& cause) {
  return Failure::delay(cause.rank(), text_of(error));
} catch (...) {
  return {Failure::Kind::other, this_rank, text_of(error)};
}

// Fails the job with an exception that this rank has caught, unless it has failed already. Returns
// the error for the application: the job's first cause, which may be another.
std::exception_ptr fail_job(Job& job, const std::exception_ptr& error) noexcept try {
  const Failure failure = failure_from(error, job.placement.rank);
  if (!job.failure.is_set()) job.watchdog.report(failure);
  advise_join_if_left_early(job.failure);
  job.check();
  failure.raise();  // Outside a scope, the job keeps no failure.
} catch (...) {
  return std::current_exception();
}

// `shown` are the first few of `count` items.
std::string abridge(std::vector<std::string> shown, std::size_t count, std::string_view separator) {
  if (count > shown.size()) shown.push_back(fmt::format("and {} more", count - shown.size()));
  return join(shown, separator);
}

PendingTensors::Peers peers_in(const Communicator& group, const CallOptions& options) {
  const auto bit_and = [&](auto& words) { group.all_reduce(words, Op::bit_and, options); };
  const auto gather = [&](const Report& own) {
    std::vector<Report> reports;
    for (const std::string& bytes : group.all_gather_value(encode_record(own), options)) {
      reports.push_back(decode_record<Report>(bytes).value());
    }
    return reports;
  };
  return {bit_and, gather};
}

}  // namespace

// One named operation. Its Work owns it, and the scheduler refers to it until it has finished.
class Scheduler::Task final : public PendingCall::Driver, public PendingTensors::Item {
 public:
  Task(std::shared_ptr<Scheduler> scheduler, Submission submission, Seconds timeout)
      : Item(std::move(submission), scheduler->activity_.clock.now(), to_nanoseconds(timeout)),
        pending(*this, scheduler->job_.watchdog),
        scheduler_(std::move(scheduler)) {}

  void run_until_finished() override {
    Lock lock(scheduler_->mutex_);
    scheduler_->drive_until(lock, [this] { return pending.is_finished(); }, deadline);
  }

  void poll() override {
    Lock lock(scheduler_->mutex_);
    if (scheduler_->has_changed_) scheduler_->schedule(Clock::now());
    if (scheduler_->funnel_ != nullptr) scheduler_->funnel_->poll_while_waiting(lock);
  }

  void recycle() noexcept override { delete this; }

  PendingCall pending;
  /// By `Clock`, whereas the times of an item leave out the time for which the job was stopped.
  const Deadline created = Clock::now();

 private:
  std::shared_ptr<Scheduler> scheduler_;
};

std::shared_ptr<Scheduler> Scheduler::make(const Communicator& comm,
                                           const CoordinatorOptions& options,
                                           const CallOptions& call) {
  auto scheduler = std::make_shared<Scheduler>(comm, options, call);
  scheduler->group_state_->before_close([weak = std::weak_ptr(scheduler)] {
    if (const auto self = weak.lock()) self->finish();
  });
  return scheduler;
}

Scheduler::Scheduler(const Communicator& comm, const CoordinatorOptions& options,
                     const CallOptions& call)
    : parent_(comm),
      parent_group_(Access::group(comm)),
      job_(parent_group_.job()),
      activity_(job_.watchdog.activity),
      funnel_(parent_group_.funnel()),
      settings_(training_settings(comm)),
      average_over_(options.average_over),
      tensors_(Negotiator(parent_group_.topology().members,
                          options.fusion_bytes.value_or(
                              settings_.fusion_bytes.value_or(default_fusion_bytes))),
               to_nanoseconds(settings_.stall_warning)) {
  require_agreement(
      comm, "Coordinator",
      {fmt::format("a fusion limit of {} bytes", tensors_.negotiator().fusion_bytes()),
       fmt::format("averages over {} ranks",
                   average_over_ == AverageOver::all_ranks ? "all" : "the active")},
      call);
  group_ = private_group(comm, "Coordinator", call);
  // A rank that has submitted nothing never enters the round. The watchdog then reports the stall,
  // and these callbacks tell it which tensors are waiting.
  group_state_ = &Access::group(*group_);
  group_state_->recorder().set_labeller([this](std::uint64_t /*round*/) {
    // A GradientSync that owns this coordinator knows the step.
    const std::string step = parent_group_.recorder().label(0);
    const Lock lock(mutex_);
    const std::string names = pending_.empty() && joining_ ? "join" : name_pending();
    return names.empty() || step.empty() ? names : names + " of " + step;
  });
  group_state_->recorder().set_coordinator([this] { return hash_pending(); },
                                           settings_.stall_warning);
  thread_ = start_thread("cohort-coord", [this] { work_in_background(); });
}

Work Scheduler::submit(Submission submission) {
  const Seconds timeout = submission.options.timeout.value_or(settings_.timeout);
  auto task = std::make_unique<Task>(shared_from_this(), std::move(submission), timeout);
  const std::string& name = task->name;
  const Lock lock(mutex_);
  if (leaving_) throw_scope_ended();
  if (failure_) raise_failure();
  if (joining_) throw Error(fmt::format("tensor {} was submitted during join()", quote(name)));
  if (!pending_.try_emplace(name, task.get()).second) {
    throw Error(fmt::format(
        "tensor {} is still in flight on this rank; wait for it first, or use another name",
        quote(name)));
  }
  if (job_.tracer != nullptr) {
    task->pending.on_finish([this, traced = task.get()](const std::exception_ptr& error) {
      if (error) return;
      job_.tracer->record_tensor(traced->name, traced->signature.operation, traced->created,
                                 batch_start_);
    });
  }
  submitted_.push_back(task.get());
  has_changed_ = true;
  if (waiters_ != 0) changed_.notify_all();
  schedule(task->created + burst_time);
  return Access::handle(PendingCall::Ptr(&task.release()->pending));
}

int Scheduler::join(const CallOptions& options) {
  if (job_.watchdog.is_in_forked_child) throw_scope_ended();
  const Activity::Waiting waiting(activity_);
  Lock lock(mutex_);
  if (leaving_) throw_scope_ended();
  if (joining_) throw Error("another thread of this rank is in join() already");
  announce_join(*group_);
  joining_ = true;
  drive_until(lock, [this] { return pending_.empty() && !driving_; });
  join_ = Join{options};
  has_changed_ = true;
  drive_until(lock, [this] { return !driving_ && (failure_ || join_->last); });
  const std::optional<int> last = std::exchange(join_, std::nullopt)->last;
  joining_ = false;
  changed_.notify_all();
  if (!last) raise_failure();
  return *last;
}

void Scheduler::close() noexcept {
  // A forked child has none of the threads, and one of them may have held the mutex at the fork.
  if (job_.watchdog.is_in_forked_child) {
    leaked_in_child_ = shared_from_this();
    return;
  }
  finish();
  group_state_->recorder().set_labeller(nullptr);
  group_state_->recorder().set_coordinator(nullptr, settings_.stall_warning);
  group_.reset();
}

void Scheduler::finish() noexcept {
  const Activity::Waiting waiting(activity_);
  Lock lock(mutex_);
  leaving_ = true;
  changed_.wait(lock, [this] { return !joining_; });
  if (std::uncaught_exceptions() != 0) {
    lock.unlock();
    job_.watchdog.wait_while_unwinding([this] {
      Lock again(mutex_);
      if (funnel_ != nullptr && !pending_.empty()) funnel_->poll_while_waiting(again);
      return pending_.empty();
    });
    lock.lock();
  }
  drive_until(lock, [this] { return pending_.empty() && !driving_; });
  std::thread background = std::move(thread_);
  lock.unlock();
  work_.notify_one();
  if (funnel_ != nullptr) funnel_->wake();
  if (background.joinable()) background.join();
}

// `drive` catches and stores the failure, so it is here that the application is told of it.
void Scheduler::raise_failure() const {
  job_.failure.mark_told();
  std::rethrow_exception(failure_);
}

void Scheduler::schedule(Deadline due) {
  if (due >= due_) return;
  due_ = due;
  if (!driving_ && waiters_ == 0) work_.notify_one();
}

void Scheduler::work_in_background() {
  Lock lock(mutex_);
  const auto has_nothing_to_do = [this] { return pending_.empty() || driving_ || waiters_ != 0; };
  while (!leaving_ || !pending_.empty()) {
    if (has_nothing_to_do()) {
      work_.wait(lock);
    } else if (const Deadline due = due_; Clock::now() < due) {
      work_.wait_until(lock, due);
    } else {
      if (funnel_ != nullptr) funnel_->await_poller(lock);
      if (!has_nothing_to_do()) drive(lock);
    }
  }
}

// Waits for another thread to finish something. It may return early.
void Scheduler::await_change(Lock& lock, Deadline deadline) {
  if (funnel_ != nullptr) return funnel_->poll_while_waiting(lock);
  changed_.wait_until(lock, deadline);
}

template <class Done>
void Scheduler::drive_until(Lock& lock, const Done& done, Deadline deadline) {
  if (done()) return;
  ++waiters_;
  // The thread that runs the round can name the missing ranks, so it gets to time out first.
  Deadline give_up = std::min(deadline, deadline_in(forever)) + 1s;
  while (!done()) {
    if (!driving_ && (has_changed_ || Clock::now() >= backoff_end_)) {
      drive(lock);
    } else if (!driving_) {
      await_change(lock, backoff_end_);
    } else if (const auto left = give_up - activity_.clock.now(); left > 0s) {
      await_change(lock, Clock::now() + left);
    } else {
      // Another thread is stuck in a round that began before this deadline was known.
      const std::string waiting = name_pending();
      lock.unlock();
      const FailureLatch::CaughtInternally caught;
      job_.watchdog.report(
          Failure::delay(-1, fmt::format("rank {} timed out waiting for {}\n{}",
                                         job_.placement.rank, waiting, job_report())));
      lock.lock();
      give_up = deadline_in(forever);
    }
  }
  if (--waiters_ == 0 && !pending_.empty()) work_.notify_one();
}

void Scheduler::drive(Lock& lock) {
  const FailureLatch::CaughtInternally caught;
  driving_ = true;
  due_ = Deadline::max();
  try {
    run_round(lock);
  } catch (...) {
    // The ranks' copies of the state may no longer agree, so nobody can go on.
    if (lock) lock.unlock();
    const std::exception_ptr cause = fail_job(job_, std::current_exception());
    lock.lock();
    // No round follows a failure, so `tensors_` never looks at these tasks again.
    failure_ = cause;
    submitted_.clear();
    for (const auto& [name, task] : std::exchange(pending_, {})) task->pending.finish(cause, lock);
  }
  if (!pending_.empty()) due_ = std::min(due_, Clock::now() + backoff_);
  driving_ = false;
  changed_.notify_all();
}

void Scheduler::run_round(Lock& lock) {
  const RankState state = join_                   ? RankState::joined
                          : leaving_ && !joining_ ? RankState::leaving
                                                  : RankState::active;
  const std::uint64_t flags =
      (has_changed_ ? 0U : is_unchanged) | (waiters_ != 0 ? is_waiting : 0U);
  has_changed_ = false;
  arrived_.clear();
  arrived_.swap(submitted_);
  lock.unlock();

  for (Task* task : arrived_) tensors_.add(*task);
  CallOptions options = join_ ? join_->options : tensors_.most_urgent()->options;
  options.timeout = options.timeout.value_or(settings_.timeout);
  const PendingTensors::Round round =
      tensors_.negotiate(peers_in(*group_, options), state, flags, activity_.clock.now());
  check_stalls(round);
  for (const auto& slots : round.batches) {
    const Activity::Working working(activity_);
    run(slots, options);
  }
  if (!round.last_to_join.empty()) {
    const Activity::Working working(activity_);
    join_->last = find_last_to_join(*group_, round.last_to_join, options);
  }
  lock.lock();

  // Waiting threads back off only if all ranks are waiting. Otherwise they enter the next round at
  // once, and block in it until the busy rank comes.
  const bool was_idle = (round.flags & is_unchanged) != 0;
  backoff_ =
      was_idle ? std::clamp<Clock::duration>(2 * backoff_, shortest_backoff, longest_round_backoff)
               : 0s;
  backoff_end_ = (round.flags & is_waiting) != 0 ? Clock::now() + backoff_ : Deadline();
}

void Scheduler::check_stalls(const PendingTensors::Round& round) const {
  const Negotiator& negotiator = tensors_.negotiator();
  const auto describe = [&](const PendingTensors::Item& item) {
    return fmt::format("tensor {} at {} has waited {} for {}", quote(item.name),
                       name_call_site(item.options),
                       name_duration(activity_.clock.now() - item.submitted),
                       name_ranks(negotiator.missing_ranks(item.slot())));
  };
  if (const auto* item = round.expired) {
    throw TimeoutError(describe(*item) + "; every rank must submit each name, or call join()",
                       negotiator.missing_ranks(item->slot()).front());
  }
  std::vector<std::string> shown;
  std::size_t count = 0;
  for (const PendingTensors::Item* item : round.stalled) {
    // Only one rank warns of each tensor.
    if (negotiator.first_submitter(item->slot()) != group_->get_rank()) continue;
    if (++count <= most_names_shown) shown.push_back(describe(*item));
  }
  if (count != 0) job_.settings.log.warning(abridge(std::move(shown), count, "; "));
}

void Scheduler::run(const std::vector<std::uint32_t>& slots, const CallOptions& options) {
  const int divisor = average_over_ == AverageOver::all_ranks
                          ? group_->get_world_size()
                          : tensors_.negotiator().active_count();
  if (join_) {
    std::vector<TensorSignature> signatures;
    signatures.reserve(slots.size());
    for (const std::uint32_t slot : slots)
      signatures.push_back(tensors_.negotiator().at(slot).signature);
    return runner_.run_without_data(*group_, signatures, divisor, options);
  }

  std::vector<const Submission*> batch;
  batch.reserve(slots.size());
  for (const std::uint32_t slot : slots) batch.push_back(&tensors_.at(slot));
  if (job_.tracer != nullptr) batch_start_ = Clock::now();
  const std::shared_ptr<PendingCall> enqueued = runner_.run(*group_, batch, divisor);

  Lock lock(mutex_);
  for (const std::uint32_t slot : slots) {
    Task& task = static_cast<Task&>(tensors_.at(slot));
    if (enqueued != nullptr) task.pending.device_work = share_of(enqueued);
    pending_.erase(task.name);
    task.pending.finish(nullptr, lock);
  }
  changed_.notify_all();
}

std::optional<std::vector<std::uint64_t>> Scheduler::hash_pending() {
  constexpr std::size_t most = 256;
  const Lock lock(mutex_);
  if (pending_.empty() && !joining_) return std::nullopt;
  std::vector<std::uint64_t> hashes;
  hashes.reserve(pending_.size());
  for (const auto& [name, task] : pending_) hashes.push_back(stable_hash(name));
  std::ranges::sort(hashes);
  hashes.resize(std::min(hashes.size(), most));
  return hashes;
}

std::string Scheduler::name_pending() const {
  std::vector<std::string_view> first(std::min(pending_.size(), most_names_shown));
  std::ranges::partial_sort_copy(std::views::keys(pending_), first);
  std::vector<std::string> shown;
  shown.reserve(first.size());
  for (const std::string_view name : first) shown.push_back("tensor " + quote(name));
  return abridge(std::move(shown), pending_.size(), ", ");
}

}  // namespace cohort::detail
