#include "tracing/tracer.hpp"

#include <algorithm>

#include "os/system.hpp"

namespace cohort::detail {
namespace {

std::int64_t nanoseconds(Clock::time_point time) {
  return std::chrono::nanoseconds(time.time_since_epoch()).count();
}

}  // namespace

// At some 50 bytes an event, all ranks' records take less than half of the control plane's store.
std::size_t Tracer::event_limit(int world_size) {
  return std::min(250'000, 8'000'000 / world_size);
}

Tracer::Tracer(const Placement& placement, std::optional<std::string> path)
    : path_(std::move(path)), limit_(event_limit(placement.world_size())) {
  record_.rank = placement.rank;
  record_.hostname = host_name();
  record_.origin = nanoseconds(Clock::now());
}

void Tracer::record_call(const Request& request, std::string_view group, std::uint64_t sequence,
                         Clock::time_point start) {
  const std::int64_t end = nanoseconds(Clock::now());
  std::size_t bytes = std::max(request.in.size_bytes(), request.out.size_bytes());
  for (const Buffer& buffer : request.list) bytes += buffer.size_bytes();
  const std::lock_guard lock(mutex_);
  Total& total = record_.totals.at(static_cast<std::size_t>(request.operation));
  ++total.calls;
  total.bytes += bytes;
  total.nanoseconds += end - nanoseconds(start);
  if (!has_room()) return;
  const char* file = request.options.file != nullptr ? request.options.file : "";
  record_.calls.push_back({nanoseconds(start), end, bytes, sequence, intern(group), intern(file),
                           request.options.line, request.operation});
}

void Tracer::record_tensor(std::string_view name, Operation operation, Clock::time_point submitted,
                           Clock::time_point start) {
  const std::int64_t end = nanoseconds(Clock::now());
  const std::lock_guard lock(mutex_);
  if (!has_room()) return;
  record_.tensors.push_back(
      {nanoseconds(submitted), nanoseconds(start), end, intern(name), operation});
}

TraceRecord Tracer::take() {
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
