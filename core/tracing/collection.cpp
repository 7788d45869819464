#include "tracing/collection.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "control/store_client.hpp"
#include "os/output_file.hpp"
#include "os/records.hpp"
#include "os/text.hpp"
#include "tracing/timeline.hpp"

namespace cohort::detail {
namespace {

// A record is stored in chunks of this size. A chunk that is not full is the last.
constexpr std::size_t record_chunk_bytes = COHORT_STORE_VALUE_LIMIT;

std::string key_of(int rank, std::size_t chunk) { return fmt::format("trace/{}/{}", rank, chunk); }

[[noreturn]] void throw_unwritable(const std::string& path) {
  throw Error(
      fmt::format("cannot write the trace {}: {}", quote(path), text_of(std::current_exception())));
}

void write_trace_file(const std::string& path, const std::vector<TraceRecord>& records) try {
  write_output(path, [&](std::ostream& out) { write_timeline(out, records); });
} catch (const Error&) {
  throw_unwritable(path);
}

void send_record(const StoreClient& store, const TraceRecord& record) {
  const std::string bytes = encode_record(record);
  for (std::size_t chunk = 0; chunk * record_chunk_bytes <= bytes.size(); ++chunk) {
    store.set(key_of(record.rank, chunk),
              bytes.substr(chunk * record_chunk_bytes, record_chunk_bytes));
  }
}

TraceRecord fetch_record(const StoreClient& store, int rank) {
  std::string bytes;
  for (std::size_t chunk = 0; bytes.size() == chunk * record_chunk_bytes; ++chunk) {
    const auto value = store.try_get(key_of(rank, chunk), Seconds(10));
    if (!value) throw Error(fmt::format("rank {} has not sent its part", rank));
    bytes += *value;
  }
  return decode_record<TraceRecord>(bytes).value();
}

// The ranks of a node share a clock, so they all take the earliest of their origins.
void align_origins(std::vector<TraceRecord>& records, const std::vector<int>& nodes) {
  std::map<int, std::int64_t> origins;
  for (const TraceRecord& record : records) {
    std::int64_t& origin = origins.try_emplace(nodes[record.rank], record.origin).first->second;
    origin = std::min(origin, record.origin);
  }
  for (TraceRecord& record : records) record.origin = origins[nodes[record.rank]];
}

}  // namespace

void check_trace_file(const std::string& path) try { check_output(path); } catch (const Error&) {
  throw_unwritable(path);
}

void finish_trace(Tracer& tracer, Client& control, const Settings& settings,
                  const Placement& placement, const std::function<void()>& leave) noexcept {
  FailureLatch& failure = control.failure();
  const StoreClient store(control);
  const std::optional<std::string>& path = tracer.path();
  std::vector<TraceRecord> records;
  records.push_back(tracer.take());
  if (placement.rank != 0 && !failure.is_set()) send_record(store, records[0]);
  leave();
  try {
    if (failure.is_set()) {
      if (!path) return;
      write_trace_file(fmt::format("{}.rank{}", *path, placement.rank), records);
      // A file at the path itself is an earlier job's, and would pass for this one's.
      if (placement.rank == 0 && is_regular_file(std::filesystem::symlink_status(*path)))
        std::filesystem::remove(*path);
    } else if (placement.rank == 0) {
      const int ranks = placement.world_size();
      for (int rank = 1; rank < ranks; ++rank) records.push_back(fetch_record(store, rank));
      align_origins(records, placement.nodes);
      if (settings.summary) print_line(summarise(records));
      if (std::ranges::any_of(records, &TraceRecord::dropped)) {
        settings.log.warning(fmt::format(
            "the trace and the slowest rank cover only the first {} events of each rank",
            Tracer::event_limit(ranks)));
      }
      if (path) write_trace_file(*path, records);
    }
  } catch (const std::exception&) {
    // A job that has failed keeps its own error.
    const std::string message = "the trace is lost: " + text_of(std::current_exception());
    failure.is_set() ? print_line(message) : failure.note_closing_error(message, placement.rank);
  }
}

}  // namespace cohort::detail
