#include "device/backlog.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "call/description.hpp"
#include "device/polling.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

// Waking the watcher for each call would cost more than the call, so it looks at intervals.
constexpr std::chrono::milliseconds watch_period(10);

std::string describe_mismatched(const Request& request) {
  if (request.operation != Operation::all_to_all_v) return describe_digested(request);
  return fmt::format("sending {} and expecting {}", name_counts(request.in_counts),
                     name_counts(request.out_counts));
}

}  // namespace

Backlog::Backlog(const BackendInstance& instance, Watchdog& watchdog)
    : instance_(instance),
      watchdog_(watchdog),
      settings_(instance.services().settings),
      topology_(instance.topology()),
      comparison_(instance.services().control, topology_) {}

bool Backlog::is_compared(const Recorder& recorder) const {
  return settings_.checks && topology_.size() > 1 &&
         recorder.identity().kind == CallKind::collective;
}

Backlog::Entry& Backlog::push(Recorder& recorder, const Request& request) {
  if (!watcher_.joinable()) watcher_ = start_thread("cohort-gpu", [this] { watch(); });
  if (is_compared(recorder)) collectives_ = &recorder;
  std::list<Entry>& entries =
      queues_.try_emplace(&recorder, watchdog_, &recorder).first->second.entries;
  if (spare_.empty()) spare_.emplace_back();
  entries.splice(entries.end(), spare_, spare_.begin());
  Entry& entry = entries.back();
  entry.number = recorder.entered();
  entry.request.assign(request);
  entry.is_enqueued = entry.runs_on_host = false;
  return entry;
}

Backlog::CallId Backlog::add(Recorder& recorder, const Request& request) {
  const Lock lock(mutex_);
  return {&recorder, push(recorder, request).number};
}

void Backlog::set_enqueued(CallId call, void* handle) {
  const Lock lock(mutex_);
  Entry& entry = queues_.at(call.queue).entries.back();
  entry.handle = handle;
  entry.is_enqueued = true;
}

void Backlog::compare_now(Recorder& recorder, const Request& request) {
  if (!is_compared(recorder)) return;
  Lock lock(mutex_);
  Entry& entry = push(recorder, request);
  entry.is_enqueued = entry.runs_on_host = true;
  const CallId call{&recorder, entry.number};
  lock.unlock();
  compare_soon(call);
  poll_until(watchdog_.failure(), [&] {
    const Lock again(mutex_);
    return compared_ >= call.number;
  });
}

void Backlog::compare_soon(CallId call) {
  Lock lock(mutex_);
  if (call.queue != collectives_ || call.number <= std::max(compared_, awaited_)) return;
  awaited_ = call.number;
  lock.unlock();
  wake_.notify_one();
}

bool Backlog::is_done(CallId call) {
  compare_soon(call);
  const Lock lock(mutex_);
  Queue& queue = queues_.at(call.queue);
  remove_finished(*call.queue, queue);
  return queue.succeeded >= call.number;
}

void Backlog::order_stream(CallId call, void* stream) {
  const Lock lock(mutex_);
  const std::list<Entry>& entries = queues_.at(call.queue).entries;
  const auto entry = std::find_if(entries.rbegin(), entries.rend(),
                                  [&](const Entry& other) { return other.number <= call.number; });
  if (entry != entries.rend() && entry->handle != nullptr)
    instance_.order_stream(entry->handle, stream);
}

// A queue's calls finish in order.
void Backlog::remove_finished(const Recorder& recorder, Queue& queue) {
  while (!failed_ && !queue.entries.empty() && queue.entries.front().is_enqueued) {
    Entry& entry = queue.entries.front();
    if (entry.handle != nullptr) {
      try {
        const bool has_finished = instance_.has_finished(entry.handle);
        // After the test, because an abort also ends the call.
        instance_.check_background_errors();
        if (!has_finished) return;
      } catch (const BackendFailure& failure) {
        return fail(queue, entry, Inquiry::Reason::transport, failure.what());
      }
      instance_.free_request(std::exchange(entry.handle, nullptr));
    }
    if (is_compared(recorder) && compared_ < entry.number) return;
    queue.succeeded = entry.number;
    queue.oldest.finish();
    spare_.splice(spare_.begin(), queue.entries, queue.entries.begin());
  }
}

void Backlog::show_to_watchdog(Queue& queue, const Entry& entry) {
  if (queue.oldest.in_progress() == entry.number) return;
  const Request& request = entry.request.get();
  cohort_signature signature = request.signature;
  queue.oldest.skip_to(entry.number);
  queue.oldest.enter(signature, request.options,
                     request.options.timeout.value_or(settings_.timeout));
}

void Backlog::fail(Queue& queue, const Entry& entry, Inquiry::Reason reason,
                   const std::string& text) {
  failed_ = true;
  if (watchdog_.failure().is_set()) return;
  show_to_watchdog(queue, entry);
  watchdog_.report_call(queue.oldest, reason, text);
}

void Backlog::poll_queues() {
  for (auto& [recorder, queue] : queues_) {
    remove_finished(*recorder, queue);
    if (failed_ || queue.entries.empty()) continue;
    const Entry& entry = queue.entries.front();
    if (entry.is_enqueued && !entry.runs_on_host) show_to_watchdog(queue, entry);
  }
}

void Backlog::compare_batch(Lock& lock) {
  if (collectives_ == nullptr || failed_) return;
  Queue& queue = queues_.at(collectives_);
  auto first = queue.entries.end();
  while (first != queue.entries.begin() && std::prev(first)->number > compared_) --first;
  batch_.clear();
  for (auto entry = first;
       entry != queue.entries.end() && batch_.size() < StoreComparison::batch_limit; ++entry) {
    batch_.push_back(summarise_call(entry->request.get(), topology_.rank));
  }
  if (batch_.empty()) return;

  // `first` stays valid, since an entry leaves its list only after it has been compared.
  lock.unlock();
  const auto verdict = comparison_.compare(batch_, watch_period, [this] {
    const Lock again(mutex_);
    poll_queues();
  });
  lock.lock();
  if (!verdict) {
    return fail(queue, *first, Inquiry::Reason::transport, comparison_.store().describe_loss());
  }
  for (std::uint64_t i = 0; i < verdict->equal_calls; ++i) compared_ = (first++)->number;
  if (verdict->next_differs == 0) return;

  const Request& request = first->request.get();
  collectives_->keep_mismatch(describe_call(first->number, request.signature, request.options.file,
                                            request.options.line, describe_mismatched(request)));
  fail(queue, *first, Inquiry::Reason::mismatch, "");
}

void Backlog::watch() {
  Lock lock(mutex_);
  while (!closed_ && !watchdog_.failure().is_set()) {
    wake_.wait_for(lock, watch_period,
                   [&] { return closed_ || (awaited_ > compared_ && !failed_); });
    compare_batch(lock);
    poll_queues();
  }
  // The watchdog would take a call that stays in progress for one that is stuck in the backend.
  failed_ = true;
  for (auto& [recorder, queue] : queues_) queue.oldest.finish();
}

void Backlog::close() noexcept {
  Lock lock(mutex_);
  if (!watcher_.joinable()) return;
  for (auto& [recorder, queue] : queues_) {
    if (queue.entries.empty()) continue;
    const CallId last{recorder, queue.entries.back().number};
    lock.unlock();
    static_cast<void>(poll_unless_failed(watchdog_.failure(), [&] { return is_done(last); }));
    lock.lock();
  }
  closed_ = true;
  lock.unlock();
  wake_.notify_one();
  watcher_.join();
  lock.lock();
  for (auto& [recorder, queue] : queues_) {
    queue.watched = nullptr;
    for (const Entry& entry : std::exchange(queue.entries, {})) {
      if (entry.handle != nullptr) instance_.free_request(entry.handle);
    }
  }
}

}  // namespace cohort::detail
