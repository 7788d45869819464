#include "tracing/tracer.hpp"

#include <algorithm>

namespace cohort::detail {
namespace {

std::int64_t nanoseconds(Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

}  // namespace

Tracer::Tracer(int rank, std::string host, std::optional<std::string> path, std::size_t limit)
    : path_(std::move(path)), limit_(limit) {
  record_.rank = rank;
  record_.host = std::move(host);
  record_.origin = nanoseconds(Clock::now());
}

void Tracer::record_call(const Call& call, Clock::time_point start) {
  const std::int64_t end = nanoseconds(Clock::now());
  const std::lock_guard lock(mutex_);
  Total& total = record_.totals.at(static_cast<std::size_t>(call.operation));
  ++total.calls;
  total.bytes += call.bytes;
  total.nanoseconds += end - nanoseconds(start);
  if (!has_room()) return;
  record_.calls.push_back({nanoseconds(start), end, call.bytes, call.sequence, intern(call.group),
                           intern(call.file != nullptr ? call.file : ""), call.line, call.operation,
                           call.operation < Operation::send});
}

void Tracer::record_tensor(std::string_view name, Operation operation, Clock::time_point submitted,
                           Clock::time_point start) {
  const std::int64_t end = nanoseconds(Clock::now());
  const std::lock_guard lock(mutex_);
  if (!has_room()) return;
  record_.tensors.push_back(
      {nanoseconds(submitted), nanoseconds(start), end, intern(name), operation});
}

Record Tracer::take() {
  const std::lock_guard lock(mutex_);
  limit_ = 0;
  std::ranges::sort(record_.calls, {}, &CallEvent::start);
  return std::exchange(record_, {});
}

bool Tracer::has_room() {
  if (record_.calls.size() + record_.tensors.size() < limit_) return true;
  ++record_.dropped;
  return false;
}

std::uint32_t Tracer::intern(std::string_view text) {
  auto found = index_.find(text);
  if (found == index_.end()) {
    found = index_.emplace(text, record_.texts.size()).first;
    record_.texts.emplace_back(text);
    // Long names use up the room of events, so that a record stays bounded.
    limit_ -= std::min(limit_, text.size() / sizeof(CallEvent));
  }
  return found->second;
}

}  // namespace cohort::detail
