#include "device/backlog.hpp"

#include <algorithm>
#include <ranges>

#include "device/polling.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

// Waking the watcher for each call would cost more than the call, so it looks at intervals.
constexpr std::chrono::milliseconds watch_period(10);

bool holds_collectives(const Recorder& queue) {
  return queue.identity().kind == CallKind::collective;
}

}  // namespace

Backlog::Backlog(const BackendInstance& instance, HostCompanion& companion, HostExecutor& host,
                 Watchdog& watchdog)
    : instance_(instance),
      companion_(companion),
      watchdog_(watchdog),
      settings_(instance.services().settings),
      topology_(instance.topology()),
      orders_transfers_(instance.capabilities().takes_batches()),
      comparison_(host, topology_),
      replays_(watchdog) {}

// Adding calls.

Backlog::Queue& Backlog::queue_of(Recorder& recorder) {
  if (latest_queue_ == nullptr || &latest_queue_->primary != &recorder)
    latest_queue_ = &find_or_add(recorder);
  return *latest_queue_;
}

Backlog::Queue& Backlog::find_or_add(Recorder& recorder) {
  if (const auto found = queues_.find(&recorder); found != queues_.end()) return found->second;
  if (!watcher_.joinable()) watcher_ = start_thread("cohort-device", [this] { watch(); });
  Queue& queue = queues_.try_emplace(&recorder, watchdog_, recorder).first->second;
  const auto report = [this, &queue](const EnqueuedCall& call) { report_comparison(queue, call); };
  // The ends of a transfer meet even without checks, since one on the host must follow the other.
  if (!holds_collectives(recorder)) {
    queue.comparer = std::make_unique<Comparer>(
        [this](auto calls) { return compare_transfer(*calls.front()); }, report, false);
  } else if (settings_.checks && topology_.size() > 1) {
    queue.comparer = std::make_unique<Comparer>(
        [this](auto calls) { return comparison_.compare(calls); }, report, true);
  }
  return queue;
}

Backlog::Sequence& Backlog::sequence_of(Queue& queue) {
  return orders_transfers_ || holds_collectives(queue.primary) ? ordered_ : queue.own_sequence;
}

Backlog::Launch& Backlog::push(Sequence& sequence) {
  if (spare_.empty()) spare_.emplace_back();
  sequence.launches.splice(sequence.launches.end(), spare_, spare_.begin());
  Launch& launch = sequence.launches.back();
  launch.number = ++sequence.added;
  launch.calls.clear();
  launch.is_enqueued = false;
  return launch;
}

Backlog::LaunchId Backlog::add(std::span<const Request* const> calls,
                               std::span<Recorder* const> queues,
                               std::span<const Position> positions) {
  const Lock lock(mutex_);
  Sequence& sequence = sequence_of(queue_of(*queues.front()));
  Launch& launch = push(sequence);
  for (std::size_t i = 0; i < calls.size(); ++i) {
    const Request& request = *calls[i];
    Queue& queue = queue_of(*queues[i]);
    const std::uint64_t number = queue.primary.number_of(request.signature);
    launch.calls.push_back({&queue, number, request.signature, request.options});
    if (queue.comparer != nullptr) queue.comparer->add(number, request, positions[i]);
    if (request.traits().is_collective) last_collective_ = launch.number;
  }
  return {&sequence, launch.number};
}

Backlog::LaunchId Backlog::add_unchecked(Recorder& queue) {
  const Lock lock(mutex_);
  Sequence& sequence = sequence_of(queue_of(queue));
  return {&sequence, push(sequence).number};
}

void Backlog::set_enqueued(LaunchId launch, void* handle) {
  const Lock lock(mutex_);
  Launch& latest = launch.sequence->launches.back();
  latest.handle = handle;
  latest.is_enqueued = true;
}

// Waiting for calls.

bool Backlog::is_done(LaunchId launch) {
  const Lock lock(mutex_);
  Sequence& sequence = *launch.sequence;
  if (sequence.succeeded >= launch.number) return true;
  if (failed_) return false;
  // Transfers are compared at once in any case.
  for (auto& [recorder, queue] : queues_) {
    if (queue.comparer != nullptr && holds_collectives(*recorder))
      static_cast<void>(queue.comparer->hurry(queue.comparer->last_added()));
  }
  remove_finished(sequence);
  return sequence.succeeded >= launch.number;
}

void Backlog::order_after(const Sequence& sequence, std::uint64_t number, void* stream) {
  for (auto launch = sequence.launches.rbegin(); launch != sequence.launches.rend(); ++launch) {
    if (launch->number <= number && launch->handle != nullptr)
      return instance_.order_stream(launch->handle, stream);
  }
}

void Backlog::order_stream(LaunchId launch, void* stream) {
  const Lock lock(mutex_);
  order_after(*launch.sequence, launch.number, stream);
}

void Backlog::order_stream_after_last(void* stream) {
  const Lock lock(mutex_);
  order_after(ordered_, ordered_.added, stream);
}

void Backlog::await_comparisons(const Recorder& queue) {
  Lock lock(mutex_);
  const auto found = queues_.find(&queue);
  if (found == queues_.end() || found->second.comparer == nullptr) return;
  Comparer& comparer = *found->second.comparer;
  lock.unlock();
  poll_until(watchdog_.failure(), [&] { return comparer.hurry(comparer.last_added()); });
}

void Backlog::await_collectives() {
  Lock lock(mutex_);
  const LaunchId last{&ordered_, last_collective_};
  lock.unlock();
  poll_until(watchdog_.failure(), [&] { return is_done(last); });
}

void Backlog::await_all() {
  Lock lock(mutex_);
  std::vector<LaunchId> lasts;
  for_each_sequence([&](Sequence& sequence) { lasts.push_back({&sequence, sequence.added}); });
  lock.unlock();
  for (const LaunchId last : lasts) poll_until(watchdog_.failure(), [&] { return is_done(last); });
  poll_until(watchdog_.failure(), [&] { return !replays_.is_replaying(); });
}

void Backlog::remove_finished(Sequence& sequence) {
  const auto is_compared = [](const Call& call) {
    return call.queue->comparer == nullptr || call.queue->comparer->has_compared(call.number);
  };
  std::list<Launch>& launches = sequence.launches;
  if (failed_ || launches.empty()) return;
  auto unfinished = launches.begin();
  try {
    for (; unfinished != launches.end() && unfinished->is_enqueued; ++unfinished) {
      if (unfinished->handle != nullptr && !instance_.has_finished(unfinished->handle)) break;
      if (!std::ranges::all_of(unfinished->calls, is_compared)) break;
    }
    // After the tests, because an abort also ends a launch.
    instance_.check_background_errors();
  } catch (const BackendFailure& failure) {
    const Launch& culprit = unfinished != launches.end() ? *unfinished : launches.back();
    if (!culprit.calls.empty())
      return fail(culprit.calls.front(), Inquiry::Reason::transport, failure.what());
    failed_ = true;
    return watchdog_.report_call(queues_.begin()->second.primary, Inquiry::Reason::transport,
                                 failure.what());
  }
  if (watchdog_.failure().is_failing()) return;
  for (Launch& launch : std::ranges::subrange(launches.begin(), unfinished)) {
    if (launch.handle != nullptr) instance_.free_request(std::exchange(launch.handle, nullptr));
    for (const Call& call : launch.calls) call.queue->oldest.finish();
    sequence.succeeded = launch.number;
  }
  spare_.splice(spare_.begin(), launches, launches.begin(), unfinished);
}

// Failures.

void Backlog::show_to_watchdog(const Call& call) {
  Recorder& oldest = call.queue->oldest;
  cohort_signature signature = call.signature;
  oldest.skip_to(call.number);
  oldest.enter(signature, call.options, call.options.timeout.value_or(settings_.timeout));
}

void Backlog::fail(const Call& call, Inquiry::Reason reason, const std::string& text) {
  // The backend may notice that calls differ before the comparison does, which explains it better.
  const bool is_news = !std::exchange(failed_, true) || reason == Inquiry::Reason::mismatch;
  if (!is_news || watchdog_.failure().is_failing()) return;
  show_to_watchdog(call);
  watchdog_.report_call(call.queue->oldest, reason, text);
}

std::size_t Backlog::compare_transfer(const EnqueuedCall& call) {
  const TransferEnd other = meet_other_end(companion_, call.request.get(), &call.position);
  if (other.is_enqueued && settings_.checks)
    require_same_position(call.request.get(), call.position, other, topology_);
  return 1;
}

void Backlog::report_comparison(Queue& queue, const EnqueuedCall& call) {
  if (watchdog_.failure().is_failing()) return;
  const Request& request = call.request.get();
  const Call failed{&queue, call.number, request.signature, request.options};
  const std::string text = text_of(std::current_exception());
  try {
    throw;
  } catch (const SignatureMismatch&) {
    queue.primary.keep_mismatch(describe_call(call.number, request.signature, request.options.file,
                                              request.options.line, describe_enqueued(request)));
    const Lock lock(mutex_);
    fail(failed, Inquiry::Reason::mismatch, "");
  } catch (const MismatchError& error) {
    watchdog_.report({Failure::Kind::mismatch, error.rank(), text});
  } catch (const TimeoutError& error) {
    watchdog_.report(Failure::delay(error.rank(), text));
  } catch (const std::exception&) {
    const Lock lock(mutex_);
    fail(failed, Inquiry::Reason::transport, text);
  }
}

// The watcher.

template <class Fn>
void Backlog::for_each_sequence(const Fn& fn) {
  fn(ordered_);
  for (auto& [recorder, queue] : queues_) fn(queue.own_sequence);
}

void Backlog::poll_backend() {
  for_each_sequence([&](Sequence& sequence) {
    remove_finished(sequence);
    if (failed_ || sequence.launches.empty() || !sequence.launches.front().is_enqueued) return;
    // A batch may have several calls of one queue. Its last is the one that a peer may lack.
    for (const Call& call : sequence.launches.front().calls) {
      if (call.queue->oldest.entered() < call.number) show_to_watchdog(call);
    }
  });
  replays_.poll();
  const Recorder* stuck = failed_ ? nullptr : replays_.stuck_call();
  try {
    if (stuck != nullptr) instance_.check_background_errors();
  } catch (const BackendFailure& failure) {
    failed_ = true;
    watchdog_.report_call(*stuck, Inquiry::Reason::transport, failure.what());
  }
}

bool Backlog::is_device_busy() {
  bool is_busy = replays_.is_replaying();
  for_each_sequence([&](const Sequence& sequence) {
    for (const Launch& launch : sequence.launches) {
      try {
        is_busy = is_busy || (launch.handle != nullptr && !instance_.has_finished(launch.handle));
      } catch (const BackendFailure&) {  // NOLINT(bugprone-empty-catch): failed work has ended too.
      }
    }
  });
  return is_busy;
}

// The application may be waiting for its device, where no exception can reach it.
void Backlog::await_abort(Lock& lock) {
  Stopwatch since_failure;
  while (true) {
    const bool is_late = since_failure.elapsed() >= settings_.abort_timeout;
    const bool is_busy = is_device_busy();
    // Without an abort nothing will end the work, so the end of the scope does not wait for it.
    if (closed_ && !(is_busy && instance_.can_abort())) return;
    if (is_busy && is_late) instance_.give_up_on_abort();
    wake_.wait_for(lock, watch_period);
  }
}

void Backlog::watch() {
  Lock lock(mutex_);
  while (!closed_ && !watchdog_.failure().is_set()) {
    wake_.wait_for(lock, watch_period, [&] { return closed_; });
    poll_backend();
  }
  // The watchdog would take a call that stays in progress for one that is stuck in the backend.
  failed_ = true;
  for (auto& [recorder, queue] : queues_) queue.oldest.finish();
  replays_.hide();
  if (watchdog_.failure().is_set()) await_abort(lock);
}

void Backlog::close() noexcept {
  Lock lock(mutex_);
  if (!watcher_.joinable()) return;
  for_each_sequence([&](Sequence& sequence) {
    const LaunchId last{&sequence, sequence.added};
    lock.unlock();
    static_cast<void>(poll_unless_failed(watchdog_.failure(), [&] { return is_done(last); }));
    lock.lock();
  });
  // The communicator must outlast a replay that is under way.
  lock.unlock();
  static_cast<void>(
      poll_unless_failed(watchdog_.failure(), [&] { return !replays_.is_replaying(); }));
  lock.lock();
  closed_ = true;
  lock.unlock();
  wake_.notify_one();
  watcher_.join();
  for (auto& [recorder, queue] : queues_) queue.comparer = nullptr;
  lock.lock();
  for (auto& [recorder, queue] : queues_) queue.watched = nullptr;
  for_each_sequence([&](Sequence& sequence) {
    for (const Launch& launch : std::exchange(sequence.launches, {})) {
      if (launch.handle != nullptr) instance_.free_request(launch.handle);
    }
  });
}

}  // namespace cohort::detail
