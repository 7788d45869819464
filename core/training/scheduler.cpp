#include "training/scheduler.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>

#include "cohort/info.hpp"
#include "communicator/access.hpp"
#include "tracing/tracer.hpp"
#include "util/system.hpp"
#include "util/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// The background thread lets a burst of submissions end first. A waiting thread does not.
constexpr auto linger = 500us;

// When ranks hold different tensors, a round can bring no news. They then pause, for ever longer.
constexpr auto shortest_rest = 50us;
constexpr auto longest_rest = 4ms;

constexpr std::size_t default_fusion_bytes = 128U << 20U;
constexpr std::size_t most_names_shown = 5;

// The first word of a round. After the AND, a flag says what holds on every rank.
constexpr std::uint64_t nothing_to_report = 1;
constexpr std::uint64_t no_news = 2;
constexpr std::uint64_t is_waiting = 4;

std::vector<int> world_ranks_of(const Communicator& comm) {
  std::vector<int> ranks(comm.get_world_size());
  for (int rank = 0; rank < comm.get_world_size(); ++rank) ranks[rank] = comm.to_world_rank(rank);
  return ranks;
}

std::string abridge(std::vector<std::string> items, std::string_view separator) {
  std::ranges::sort(items);
  if (const std::size_t count = items.size(); count > most_names_shown) {
    items.resize(most_names_shown);
    items.push_back(fmt::format("and {} more", count - most_names_shown));
  }
  return join(items, separator);
}

}  // namespace

// Its Work owns it. The scheduler lets go of it before `finished` becomes true.
class Scheduler::Task final : public Completion, public Submission {
 public:
  Task(std::shared_ptr<Scheduler> scheduler, Submission submission)
      : Submission(std::move(submission)),
        timeout(to_nanoseconds(options.timeout.value_or(scheduler->settings_.timeout))),
        scheduler_(std::move(scheduler)) {}

  void wait() override {
    await();
    if (error) std::rethrow_exception(error);
  }

  Job& job() noexcept override { return scheduler_->job_; }

  bool done() override {
    if (finished.load(std::memory_order_acquire)) return true;
    const Lock lock(scheduler_->mutex_);
    if (scheduler_->has_news_) scheduler_->schedule(Clock::now());
    return false;
  }

  void release() noexcept override { delete this; }

  const Clock::time_point submitted = Clock::now();
  const Clock::duration timeout;
  std::optional<std::uint32_t> slot;
  bool warned = false;
  std::exception_ptr error;
  std::atomic<bool> finished = false;

 private:
  void await() {
    const auto is_finished = [this] { return finished.load(std::memory_order_acquire); };
    if (is_finished()) return;
    Lock lock(scheduler_->mutex_);
    scheduler_->drive_until(lock, is_finished, submitted + timeout);
  }

  std::shared_ptr<Scheduler> scheduler_;
};

Scheduler::Scheduler(const Communicator& comm, const CoordinatorOptions& options,
                     const CallOptions& call)
    : parent_(comm),
      job_(Access::group(comm).job()),
      settings_(training_settings(comm)),
      average_over_(options.average_over),
      negotiator_(
          world_ranks_of(comm),
          options.fusion_bytes.value_or(settings_.fusion_bytes.value_or(default_fusion_bytes))) {
  require_agreement(comm, "Coordinator",
                    {fmt::format("a fusion limit of {} bytes", negotiator_.fusion_bytes()),
                     fmt::format("averages over {} ranks",
                                 average_over_ == AverageOver::all_ranks ? "all" : "the active")},
                    call);
  group_ = private_group(comm, "Coordinator", call);
  // A rank that has submitted nothing holds up the round itself, which only core can see.
  inner_ = &Access::group(*group_);
  const Recorder& outer = Access::group(comm).recorder();
  inner_->recorder().set_subject([this, &outer](std::uint64_t /*round*/) {
    // A GradientSync that owns this coordinator knows the step.
    const std::string step = outer.subject(0);
    const Lock lock(mutex_);
    const std::string names = pending_.empty() && joining_ ? "join" : name_pending();
    return names.empty() || step.empty() ? names : names + " of " + step;
  });
  inner_->recorder().set_idling([this] { return hash_pending(); });
  inner_->recorder().set_stall_warning(settings_.stall_warning);
  thread_ = start_thread("cohort-coord", [this] { work_in_background(); });
}

Work Scheduler::submit(Submission submission) {
  auto task = std::make_unique<Task>(shared_from_this(), std::move(submission));
  const std::string& name = task->request.name;
  const Lock lock(mutex_);
  if (failure_) job_.hand_over([&] { std::rethrow_exception(failure_); });
  if (joining_) throw Error(fmt::format("tensor {} was submitted during join()", quote(name)));
  if (!pending_.try_emplace(name, task.get()).second) {
    throw Error(fmt::format(
        "tensor {} is still in flight on this rank; wait for it first, or use another name",
        quote(name)));
  }
  has_news_ = true;
  if (waiters_ != 0) changed_.notify_all();
  schedule(task->submitted + linger);
  return task.release()->handle();
}

int Scheduler::join(const CallOptions& options) {
  const Activity::Waiting waiting(job_.activity);
  Lock lock(mutex_);
  if (joining_) throw Error("another thread of this rank is in join() already");
  joining_ = true;
  drive_until(lock, [this] { return pending_.empty() && !driving_; });
  join_ = Join{options, Clock::now()};
  has_news_ = true;
  drive_until(lock, [this] { return !driving_ && (failure_ || join_->last); });
  const std::optional<int> last = std::exchange(join_, std::nullopt)->last;
  joining_ = false;
  if (!last) job_.hand_over([&] { std::rethrow_exception(failure_); });
  return *last;
}

void Scheduler::close() noexcept {
  const Activity::Waiting waiting(job_.activity);
  if (std::uncaught_exceptions() != 0) {
    job_.wait_while_unwinding([this] {
      const Lock lock(mutex_);
      return pending_.empty();
    });
  }
  Lock lock(mutex_);
  drive_until(lock, [this] { return pending_.empty() && !driving_; });
  closed_ = true;
  lock.unlock();
  work_.notify_one();
  thread_.join();
  inner_->recorder().set_subject(nullptr);
  inner_->recorder().set_idling(nullptr);
  group_.reset();
}

void Scheduler::schedule(Deadline due) {
  if (due >= due_) return;
  due_ = due;
  if (!driving_ && waiters_ == 0) work_.notify_one();
}

void Scheduler::work_in_background() {
  Lock lock(mutex_);
  while (!closed_) {
    if (pending_.empty() || driving_ || waiters_ != 0) {
      work_.wait(lock);
    } else if (const Deadline due = due_; Clock::now() < due) {
      work_.wait_until(lock, due);
    } else {
      drive(lock);
    }
  }
}

template <class Done>
void Scheduler::drive_until(Lock& lock, const Done& done, Deadline deadline) {
  if (done()) return;
  ++waiters_;
  // The driver names the missing ranks, so it gets a moment to time out first.
  Deadline patience = std::min(deadline, deadline_in(forever)) + 1s;
  while (!done()) {
    if (!driving_ && (has_news_ || Clock::now() >= resting_until_)) {
      drive(lock);
    } else if (!driving_) {
      changed_.wait_until(lock, Deadline(resting_until_));
    } else if (changed_.wait_until(lock, patience) == std::cv_status::timeout && !done()) {
      // The driver is held in a round that began before this deadline was known.
      const std::string waiting = name_pending();
      lock.unlock();
      const Job::Unseen unseen;
      job_.report(
          {Failure::Kind::timeout, -1,
           fmt::format("rank {} timed out waiting for {}\n{}", job_.rank, waiting, job_report())});
      lock.lock();
      patience = deadline_in(forever);
    }
  }
  if (--waiters_ == 0 && !pending_.empty()) work_.notify_one();
}

void Scheduler::drive(Lock& lock) {
  const Job::Unseen unseen;
  driving_ = true;
  due_ = Deadline::max();
  try {
    run_round(lock);
  } catch (...) {
    // The ranks' copies of the state may no longer agree, so nobody can go on.
    if (lock) lock.unlock();
    const std::exception_ptr cause = inner_->is_closed()
                                         ? std::current_exception()
                                         : with_join_hint(fail_job(job_, std::current_exception()));
    lock.lock();
    fail_pending(cause);
  }
  if (!pending_.empty()) due_ = std::min(due_, Clock::now() + rest_);
  driving_ = false;
  changed_.notify_all();
}

void Scheduler::run_round(Lock& lock) {
  const auto now = Clock::now();
  const auto stall = to_nanoseconds(settings_.stall_warning);
  const std::size_t slot_count = negotiator_.slot_count();
  words_.assign(1 + ((slot_count + 63) / 64), join_ ? ~std::uint64_t{0} : 0);
  announced_.clear();
  bool must_report = join_ && !std::exchange(join_->announced, true);
  const Task* most_urgent = nullptr;
  for (const auto& [name, task] : pending_) {
    announced_.push_back(task);
    if (!task->slot) task->slot = negotiator_.find(task->request);
    if (task->slot) words_[1 + (*task->slot / 64)] |= std::uint64_t{1} << (*task->slot % 64);
    const auto age = now - task->submitted;
    must_report |= !task->slot || age >= task->timeout || (age >= stall && !task->warned);
    if (most_urgent == nullptr || task->timeout < most_urgent->timeout) most_urgent = task;
  }
  words_[0] = (must_report ? 0U : nothing_to_report) | (has_news_ ? 0U : no_news) |
              (waiters_ != 0 ? is_waiting : 0U);
  has_news_ = false;
  CallOptions options = most_urgent != nullptr ? most_urgent->options : join_->options;
  options.timeout = options.timeout.value_or(settings_.timeout);

  lock.unlock();
  group_->all_reduce(words_, Op::bit_and, options);
  const Batches batches = (words_[0] & nothing_to_report) != 0
                              ? negotiator_.agree(std::span(words_).subspan(1))
                              : exchange_reports(options);
  by_slot_.assign(negotiator_.slot_count(), nullptr);
  for (Task* task : announced_) by_slot_[*task->slot] = task;
  for (const auto& slots : batches) {
    const Activity::Working working(job_.activity);
    run(slots, options);
  }
  lock.lock();

  // A rank that waits goes straight into the next round, and blocks there, as long as some rank is
  // still at work: that one sets the pace.
  const bool quiet = (words_[0] & no_news) != 0;
  rest_ = quiet ? std::clamp<Clock::duration>(2 * rest_, shortest_rest, longest_rest) : 0s;
  resting_until_ = (words_[0] & is_waiting) != 0 ? Clock::now() + rest_ : Deadline();
}

Batches Scheduler::exchange_reports(const CallOptions& options) {
  Report report;
  for (const Task* task : announced_) {
    if (task->slot) {
      report.cached.push_back(*task->slot);
    } else {
      report.fresh.push_back(task->request);
    }
  }
  // All ranks have just left one collective, so these ages compare without a common clock.
  if (join_) report.joined_for = Seconds(Clock::now() - join_->since).count();

  Resolution resolution = negotiator_.resolve(group_->all_gather_value(report, options));
  for (Task* task : announced_) task->slot = negotiator_.find(task->request);
  if (join_) join_->last = resolution.last_to_join;
  check_stalls(resolution);
  return std::move(resolution.batches);
}

void Scheduler::check_stalls(const Resolution& resolution) {
  const auto now = Clock::now();
  std::vector<std::string> stalled;
  for (Task* task : announced_) {
    const auto found = resolution.waiting.find(*task->slot);
    if (found == resolution.waiting.end()) continue;
    const Absence& absence = found->second;
    const Seconds age = now - task->submitted;
    const auto describe = [&] {
      return fmt::format("tensor {} at {} has waited {} for {}", quote(task->request.name),
                         name_place(task->options.file, task->options.line), name_duration(age),
                         name_ranks(absence.missing));
    };
    if (age >= task->timeout) {
      throw TimeoutError(describe() + "; every rank must submit each name, or call join()",
                         absence.missing.front());
    }
    if (age >= settings_.stall_warning && !std::exchange(task->warned, true) &&
        absence.first_present == group_->get_rank()) {
      stalled.push_back(describe());
    }
  }
  if (!stalled.empty()) settings_.log.warning(abridge(stalled, "; "));
}

void Scheduler::run(const std::vector<std::uint32_t>& slots, const CallOptions& options) {
  const int divisor = average_over_ == AverageOver::all_ranks ? group_->get_world_size()
                                                              : negotiator_.active_count();
  if (join_) {
    std::vector<Form> forms;
    forms.reserve(slots.size());
    for (const std::uint32_t slot : slots) forms.push_back(negotiator_.at(slot).form);
    shadow_batch(*group_, forms, divisor, options);
    return;
  }

  std::vector<const Submission*> batch;
  batch.reserve(slots.size());
  for (const std::uint32_t slot : slots) batch.push_back(by_slot_[slot]);
  Tracer* const tracer = job_.tracer.get();
  const auto start = tracer != nullptr ? Clock::now() : Clock::time_point();
  run_batch(*group_, batch, divisor);

  const Lock lock(mutex_);
  for (const std::uint32_t slot : slots) {
    Task& task = *by_slot_[slot];
    if (tracer != nullptr) {
      tracer->record_tensor(task.request.name, task.request.form.operation, task.submitted, start);
    }
    pending_.erase(task.request.name);
    task.finished.store(true, std::memory_order_release);
  }
  changed_.notify_all();
}

void Scheduler::fail_pending(const std::exception_ptr& error) {
  failure_ = error;
  for (const auto& [name, task] : std::exchange(pending_, {})) {
    task->error = failure_;
    task->finished.store(true, std::memory_order_release);
  }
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
  std::vector<std::string> names;
  names.reserve(pending_.size());
  for (const auto& [name, task] : pending_) names.push_back("tensor " + quote(name));
  return abridge(std::move(names), ", ");
}

}  // namespace cohort::detail
