#include "tracing/session.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/plugin.h"
#include "group/group.hpp"
#include "os/output_file.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "tracing/timeline.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// At some 50 bytes an event, all ranks' records take less than half of the store.
constexpr std::size_t events_per_rank = 250'000;
constexpr std::size_t events_per_job = 8'000'000;
constexpr std::size_t piece_bytes = COHORT_STORE_VALUE_LIMIT;

std::size_t event_limit(const Job& job) {
  return std::min(events_per_rank, events_per_job / job.nodes.size());
}

std::string key_of(int rank, std::size_t piece) { return fmt::format("trace/{}/{}", rank, piece); }

// A piece that is not full is the last.
void publish(Job& job, const Record& record) {
  const std::string bytes = encode(record);
  for (std::size_t piece = 0; piece * piece_bytes <= bytes.size(); ++piece) {
    job.control().send(
        Set{key_of(job.rank, piece), bytes.substr(piece * piece_bytes, piece_bytes)});
  }
}

Record fetch(Job& job, int rank) {
  Client& client = job.control();
  std::string bytes;
  for (std::size_t piece = 0; bytes.size() == piece * piece_bytes; ++piece) {
    const std::uint64_t request = client.new_request();
    client.send(Get{request, key_of(rank, piece)});
    const auto value = client.await_reply(request, deadline_in(10s));
    if (!value) throw Error(fmt::format("rank {} has not sent its part", rank));
    bytes += *value;
  }
  return decode<Record>(bytes);
}

[[noreturn]] void throw_unwritable(const std::string& path) {
  throw Error(
      fmt::format("cannot write the trace {}: {}", quote(path), text_of(std::current_exception())));
}

void write_file(const std::string& path, const std::vector<Record>& records) try {
  write_output(path, [&](std::ostream& out) { write_timeline(out, records); });
} catch (const Error&) {
  throw_unwritable(path);
}

void check_file(const std::string& path) try { check_output(path); } catch (const Error&) {
  throw_unwritable(path);
}

void report(Job& job, Record own) {
  std::vector<Record> records;
  records.push_back(std::move(own));
  for (int rank = 1; std::cmp_less(rank, job.nodes.size()); ++rank) {
    records.push_back(fetch(job, rank));
    // The ranks of a node share a clock.
    const auto first = std::ranges::find(job.nodes, job.nodes[rank]) - job.nodes.begin();
    records[first].origin = std::min(records[first].origin, records.back().origin);
  }
  for (Record& record : records) {
    record.origin =
        records[std::ranges::find(job.nodes, job.nodes[record.rank]) - job.nodes.begin()].origin;
  }

  if (job.settings.summary) print_line(summarise(records));
  if (std::ranges::any_of(records, &Record::dropped)) {
    job.settings.log.warning(
        fmt::format("the trace and the slowest rank cover only the first {} events of each rank",
                    event_limit(job)));
  }
  if (const auto& path = job.tracer->path()) write_file(*path, records);
}

// Unlike a barrier, this cannot fail on a slow rank because a quick one has failed after it.
void await_all_ranks(Job& job) {
  Recorder startup(Wait{Wait::Kind::start, std::string(world_id)});
  const Watchdog::Ticket ticket = job.watch(startup);
  cohort_signature none{};
  startup.enter(none, {}, job.settings.startup_timeout);
  job.store_fold(std::string(world_id) + "/tracing", job.rank, static_cast<int>(job.nodes.size()),
                 "", [](std::string& /*ours*/, const std::string& /*theirs*/) {});
}

}  // namespace

std::optional<std::string> trace_path(const Settings& settings, const Backend& backend) {
  const bool is_given = lookup(settings.given, "trace").has_value();
  if (is_given || !backend.has(COHORT_NEGOTIATED)) return settings.trace;
  return lookup(current_environment(), "HOROVOD_TIMELINE");
}

void start_tracing(Group& world) {
  Job& job = world.job();
  auto path = trace_path(job.settings, job.backend);
  if (!path && !job.settings.summary) return;
  try {
    // The program may change its working directory before the end.
    if (path) path = std::filesystem::absolute(*path);
    if (path && job.rank == 0) check_file(*path);
  } catch (const std::exception&) {
    job.fail({Failure::Kind::other, job.rank, text_of(std::current_exception())});
  }
  // Nodes have clocks of their own. The end of a warm barrier is the instant that they share.
  for (int round = 0; round < 3; ++round) {
    world.call({Operation::barrier, {.timeout = job.settings.startup_timeout}});
  }
  job.tracer = std::make_shared<Tracer>(job.rank, host_name(), std::move(path), event_limit(job));
  await_all_ranks(job);
}

void finish_tracing(Job& job, const std::function<void()>& leave) noexcept {
  if (job.tracer == nullptr) return leave();
  Record record = job.tracer->take();
  if (job.rank != 0 && !job.has_failed()) publish(job, record);
  leave();
  try {
    if (!job.has_failed()) {
      if (job.rank == 0) report(job, std::move(record));
    } else if (const auto& path = job.tracer->path()) {
      write_file(fmt::format("{}.rank{}", *path, job.rank), {std::move(record)});
      // What is there is an earlier job's.
      if (job.rank == 0 && std::filesystem::is_regular_file(std::filesystem::symlink_status(*path)))
        std::filesystem::remove(*path);
    }
  } catch (const std::exception&) {
    // A job that has failed keeps its own error.
    const std::string message = "the trace is lost: " + text_of(std::current_exception());
    job.has_failed() ? print_line(message) : job.note_unclean_end(message);
  }
}

}  // namespace cohort::detail
