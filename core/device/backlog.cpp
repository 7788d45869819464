#include "device/backlog.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "device/patience.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// Waking the watcher for each call would cost more than the call, so it looks at intervals.
constexpr std::chrono::milliseconds period(10);

}  // namespace

Backlog::Queue::Queue(Job& job, const Recorder& channel)
    : oldest(channel, Recorder::Role::backlog), ticket(job.watch(oldest)) {}

Backlog::Backlog(const Transport& transport)
    : transport_(transport),
      job_(transport.job()),
      topology_(transport.topology()),
      agreement_(job_, topology_) {}

bool Backlog::is_compared(const Recorder& channel) const {
  return job_.settings.checks && topology_.size() > 1 &&
         channel.identity().kind == Wait::Kind::collective;
}

Backlog::Entry& Backlog::push(Recorder& channel, const Request& request) {
  if (!watcher_.joinable()) watcher_ = start_thread("cohort-gpu", [this] { watch(); });
  if (is_compared(channel)) collectives_ = &channel;
  std::list<Entry>& entries = queues_.try_emplace(&channel, job_, channel).first->second.entries;
  if (spare_.empty()) spare_.emplace_back();
  entries.splice(entries.end(), spare_, spare_.begin());
  Entry& entry = entries.back();
  entry.number = channel.entered();
  entry.claim = claim_of(request, topology_.rank);
  entry.options = request.options;
  entry.reduction = request.reduction;
  entry.purpose = request.purpose;
  entry.value_type = request.value_type;
  entry.in_counts.assign(request.in_counts.begin(), request.in_counts.end());
  entry.out_counts.assign(request.out_counts.begin(), request.out_counts.end());
  entry.list.assign(request.list.begin(), request.list.end());
  entry.ranks.assign(request.ranks.begin(), request.ranks.end());
  entry.launched = entry.on_host = false;
  return entry;
}

Backlog::Place Backlog::add(Recorder& channel, const Request& request) {
  const Lock lock(mutex_);
  return {&channel, push(channel, request).number};
}

void Backlog::launched(Place place, void* request) {
  const Lock lock(mutex_);
  Entry& entry = queues_.at(place.channel).entries.back();
  entry.request = request;
  entry.launched = true;
}

void Backlog::agree(Recorder& channel, const Request& request) {
  if (!is_compared(channel)) return;
  Lock lock(mutex_);
  Entry& entry = push(channel, request);
  entry.launched = entry.on_host = true;
  const Place place{&channel, entry.number};
  lock.unlock();
  hurry(place);
  poll_until(job_, [&] {
    const Lock again(mutex_);
    return agreed_ >= place.number;
  });
}

void Backlog::hurry(Place place) {
  Lock lock(mutex_);
  if (place.channel != collectives_ || place.number <= std::max(agreed_, awaited_)) return;
  awaited_ = place.number;
  lock.unlock();
  wake_.notify_one();
}

bool Backlog::is_done(Place place) {
  hurry(place);
  const Lock lock(mutex_);
  Queue& queue = queues_.at(place.channel);
  retire(*place.channel, queue);
  return queue.finished >= place.number;
}

void Backlog::wait(Place place) {
  poll_until(job_, [&] { return is_done(place); });
}

void Backlog::order(Place place, void* stream) {
  const Lock lock(mutex_);
  const std::list<Entry>& entries = queues_.at(place.channel).entries;
  const auto entry = std::find_if(entries.rbegin(), entries.rend(),
                                  [&](const Entry& other) { return other.number <= place.number; });
  if (entry == entries.rend() || entry->request == nullptr) return;
  cohort_text error{};
  const int status = transport_.backend().table.request_order(transport_.instance(), entry->request,
                                                              stream, &error);
  if (status != COHORT_PLUGIN_OK) throw Error(error.text);
}

// A channel's calls finish in order.
void Backlog::retire(const Recorder& channel, Queue& queue) {
  while (!failed_ && !queue.entries.empty() && queue.entries.front().launched) {
    Entry& entry = queue.entries.front();
    if (entry.request != nullptr) {
      const cohort_plugin& table = transport_.backend().table;
      try {
        cohort_text error;
        const int status = table.request_test(transport_.instance(), entry.request, &error);
        if (status == COHORT_PLUGIN_FAILED) transport_.raise(status, error);
        // After the test, because an abort also ends the request.
        transport_.poll();
        if (status == COHORT_PLUGIN_PENDING) return;
      } catch (const BackendFailure& failure) {
        return fail(queue, entry, Inquiry::Reason::transport, failure.what());
      }
      table.request_free(transport_.instance(), std::exchange(entry.request, nullptr));
    }
    if (is_compared(channel) && agreed_ < entry.number) return;
    queue.finished = entry.number;
    queue.oldest.finish();
    spare_.splice(spare_.begin(), queue.entries, queue.entries.begin());
  }
}

void Backlog::show(Queue& queue, const Entry& entry) {
  if (queue.oldest.in_progress() == entry.number) return;
  cohort_signature signature = entry.claim.signature;
  queue.oldest.skip_to(entry.number);
  queue.oldest.enter(signature, entry.options,
                     entry.options.timeout.value_or(job_.settings.timeout));
}

void Backlog::fail(Queue& queue, const Entry& entry, Inquiry::Reason reason,
                   const std::string& text) {
  failed_ = true;
  if (job_.has_failed()) return;
  show(queue, entry);
  job_.inquire(queue.oldest, reason, text);
}

void Backlog::inspect() {
  for (auto& [channel, queue] : queues_) {
    retire(*channel, queue);
    if (failed_ || queue.entries.empty()) continue;
    const Entry& entry = queue.entries.front();
    if (entry.launched && !entry.on_host) show(queue, entry);
  }
}

void Backlog::compare_batch(Lock& lock) {
  if (collectives_ == nullptr || failed_) return;
  Queue& queue = queues_.at(collectives_);
  auto first = queue.entries.end();
  while (first != queue.entries.begin() && std::prev(first)->number > agreed_) --first;
  batch_.clear();
  for (auto entry = first; entry != queue.entries.end() && batch_.size() < Agreement::batch_limit;
       ++entry) {
    batch_.push_back(entry->claim);
  }
  if (batch_.empty()) return;

  // Entries that are not agreed on stay in their list meanwhile.
  lock.unlock();
  const auto verdict = agreement_.settle(batch_, period, [this] {
    const Lock again(mutex_);
    inspect();
  });
  lock.lock();
  if (!verdict) {
    return fail(queue, *first, Inquiry::Reason::transport,
                "rank 0 has left its scope, and the job's store has gone with it");
  }
  for (std::uint64_t i = 0; i < verdict->agreed; ++i) agreed_ = (first++)->number;
  if (verdict->differs == 0) return;

  const Entry& odd = *first;
  const auto operation = static_cast<Operation>(odd.claim.signature.operation);
  PastCall call = describe_call(odd.claim.signature);
  call.number = odd.number;
  call.where = name_place(odd.options.file, odd.options.line);
  const std::string details =
      operation == Operation::all_to_all_v
          ? fmt::format("sending {} and expecting {}", name_counts(odd.in_counts),
                        name_counts(odd.out_counts))
          : describe_details({.operation = operation,
                              .options = {},
                              .reduction = odd.reduction,
                              .in_counts = odd.in_counts,
                              .out_counts = odd.out_counts,
                              .purpose = odd.purpose,
                              .list = odd.list,
                              .ranks = odd.ranks,
                              .value_type = odd.value_type});
  if (!details.empty()) call.arguments += (call.arguments.empty() ? "" : ", ") + details;
  collectives_->pin(std::move(call));
  fail(queue, odd, Inquiry::Reason::mismatch, "");
}

void Backlog::watch() {
  Lock lock(mutex_);
  while (!closed_ && !job_.has_failed()) {
    wake_.wait_for(lock, period, [&] { return closed_ || (awaited_ > agreed_ && !failed_); });
    compare_batch(lock);
    inspect();
  }
  // The watchdog would take a call that stays in progress for one that is stuck in the backend.
  failed_ = true;
  for (auto& [channel, queue] : queues_) queue.oldest.finish();
}

void Backlog::close() noexcept {
  Lock lock(mutex_);
  if (!watcher_.joinable()) return;
  for (auto& [channel, queue] : queues_) {
    if (queue.entries.empty()) continue;
    const Place last{channel, queue.entries.back().number};
    lock.unlock();
    static_cast<void>(poll_while_healthy(job_, [&] { return is_done(last); }));
    lock.lock();
  }
  closed_ = true;
  lock.unlock();
  wake_.notify_one();
  watcher_.join();
  lock.lock();
  for (auto& [channel, queue] : queues_) {
    queue.ticket = nullptr;
    for (const Entry& entry : std::exchange(queue.entries, {})) {
      if (entry.request != nullptr)
        transport_.backend().table.request_free(transport_.instance(), entry.request);
    }
  }
}

}  // namespace cohort::detail
