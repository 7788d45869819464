#include "tracing/timeline.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <ostream>

#include "call/traits.hpp"

namespace cohort::detail {
namespace {

// Finds the last rank to arrive at each collective.
class Arrivals {
 public:
  struct Last {
    std::int64_t time = 0;  // Since the origin.
    const TraceRecord* record = nullptr;
    const CallEvent* call = nullptr;
  };

  explicit Arrivals(const std::vector<TraceRecord>& records) {
    for (const TraceRecord& record : records) {
      for (const CallEvent& call : record.calls) {
        if (!traits_of(call.operation).is_collective) continue;
        Last& last = last_[{record.texts[call.group], call.sequence}];
        const std::int64_t time = call.start - record.origin;
        if (last.record == nullptr || time > last.time) last = {time, &record, &call};
      }
    }
  }

  // Whom this call waited for, and for how many nanoseconds. A call that ended before the last rank
  // came, as a broadcast's root may, waited for nobody.
  [[nodiscard]] std::pair<Last, std::int64_t> wait_of(const TraceRecord& record,
                                                      const CallEvent& call) const {
    if (!traits_of(call.operation).is_collective) return {};
    const Last& last = last_.at({record.texts[call.group], call.sequence});
    if (last.time > call.end - record.origin) return {};
    return {last, last.time - (call.start - record.origin)};
  }

 private:
  std::map<std::pair<std::string_view, std::uint64_t>, Last> last_;
};

std::string json_string(const std::string& text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

// Viewers drop slices that overlap on one track, so each call takes the first track that is free.
std::vector<std::size_t> assign_tracks(const std::vector<CallEvent>& calls) {
  std::vector<std::int64_t> busy_until;
  std::vector<std::size_t> tracks;
  tracks.reserve(calls.size());
  for (const CallEvent& call : calls) {
    auto track = std::ranges::find_if(busy_until, [&](auto end) { return end <= call.start; });
    if (track == busy_until.end()) track = busy_until.insert(track, 0);
    *track = call.end;
    tracks.push_back(track - busy_until.begin() + 1);
  }
  return tracks;
}

class Writer {
 public:
  Writer(std::ostream& out, const std::vector<TraceRecord>& records)
      : out_(out), arrivals_(records) {
    for (const TraceRecord& record : records) tracks_[&record] = assign_tracks(record.calls);
  }

  void write(const TraceRecord& record) {
    std::vector<std::string> texts(record.texts.size());
    std::ranges::transform(record.texts, texts.begin(), json_string);
    const std::string name = fmt::format("rank {} on {}", record.rank, record.hostname);
    event(R"("ph":"M","name":"process_name","pid":{},"args":{{"name":{}}})", record.rank,
          json_string(name));
    event(R"("ph":"M","name":"process_sort_index","pid":{0},"args":{{"sort_index":{0}}})",
          record.rank);
    for (const CallEvent& call : record.calls) write_call(record, call, texts);
    for (const TensorEvent& tensor : record.tensors) write_tensor(record, tensor, texts);
  }

 private:
  // A wait shorter than this is noise, and would only double the file.
  static constexpr std::int64_t shortest_wait = 10'000;

  template <class... Args>
  void event(fmt::format_string<Args...> fields, Args&&... args) {
    out_ << (std::exchange(first_, false) ? "\n{" : ",\n{")
         << fmt::format(fields, std::forward<Args>(args)...) << '}';
  }

  static double microseconds(std::int64_t nanoseconds) { return nanoseconds / 1e3; }

  [[nodiscard]] std::string position(const TraceRecord& record, const CallEvent& call,
                                     std::int64_t offset = 0) const {
    return fmt::format(R"("pid":{},"tid":{},"ts":{:.3f})", record.rank,
                       tracks_.at(&record)[&call - record.calls.data()],
                       microseconds(call.start + offset - record.origin));
  }

  void write_call(const TraceRecord& record, const CallEvent& call,
                  const std::vector<std::string>& texts) {
    event(R"("ph":"X","cat":"call","name":"{}",{},"dur":{:.3f},)"
          R"("args":{{"bytes":{},"call":{},"group":{},"file":{},"line":{}}})",
          name_of(call.operation), position(record, call), microseconds(call.end - call.start),
          call.bytes, call.sequence, texts[call.group], texts[call.file], call.line);
    const auto [last, waited] = arrivals_.wait_of(record, call);
    if (waited < shortest_wait) return;
    event(R"("ph":"X","cat":"wait","name":"waiting for rank {}",{},"dur":{:.3f})",
          last.record->rank, position(record, call), microseconds(waited));
    event(R"("ph":"s","cat":"wait","name":"arrival","id":{},{})", ++id_,
          position(*last.record, *last.call));
    event(R"("ph":"f","bp":"e","cat":"wait","name":"arrival","id":{},{})", id_,
          position(record, call, waited + 1));
  }

  // The phases have the names that Horovod's timeline gives them.
  void write_tensor(const TraceRecord& record, const TensorEvent& tensor,
                    const std::vector<std::string>& texts) {
    const std::string phase = tensor.operation == Operation::all_reduce  ? "ALLREDUCE"
                              : tensor.operation == Operation::broadcast ? "BROADCAST"
                                                                         : "ALLGATHER";
    const std::string negotiate = "\"NEGOTIATE_" + phase + '"';
    const std::string run = '"' + phase + '"';
    const auto mark = [&, id = ++id_](char edge, const std::string& name, std::int64_t time) {
      event(
          R"("ph":"{}","cat":"tensor","name":{},"id2":{{"local":"{:#x}"}},"pid":{},"tid":1,"ts":{:.3f})",
          edge, name, id, record.rank, microseconds(time - record.origin));
    };
    mark('b', texts[tensor.name], tensor.submitted);
    mark('b', negotiate, tensor.submitted);
    mark('e', negotiate, tensor.start);
    mark('b', run, tensor.start);
    mark('e', run, tensor.end);
    mark('e', texts[tensor.name], tensor.end);
  }

  std::ostream& out_;
  Arrivals arrivals_;
  std::map<const TraceRecord*, std::vector<std::size_t>> tracks_;
  std::uint64_t id_ = 0;
  bool first_ = true;
};

}  // namespace

void write_timeline(std::ostream& out, const std::vector<TraceRecord>& records) {
  Writer writer(out, records);
  out << R"({"displayTimeUnit":"ms","traceEvents":[)";
  for (const TraceRecord& record : records) writer.write(record);
  out << "\n]}\n";
}

std::string summarise(const std::vector<TraceRecord>& records) {
  const auto ranks = static_cast<double>(records.size());
  std::string text =
      fmt::format("summary of {} ranks, as means per rank\n  {:<18}{:>12}{:>18}{:>12}",
                  records.size(), "operation", "calls", "bytes", "seconds");
  for (std::size_t operation = 0; operation < Totals().size(); ++operation) {
    Total sum;
    for (const TraceRecord& record : records) {
      sum.calls += record.totals[operation].calls;
      sum.bytes += record.totals[operation].bytes;
      sum.nanoseconds += record.totals[operation].nanoseconds;
    }
    if (sum.calls == 0) continue;
    text += fmt::format(
        "\n  {:<18}{:>12.10g}{:>18.0f}{:>12.6f}", name_of(static_cast<Operation>(operation)),
        std::round(10 * sum.calls / ranks) / 10, sum.bytes / ranks, sum.nanoseconds / ranks / 1e9);
  }

  const Arrivals arrivals(records);
  std::map<int, std::int64_t> caused;
  for (const TraceRecord& record : records) {
    for (const CallEvent& call : record.calls) {
      const auto [last, waited] = arrivals.wait_of(record, call);
      if (waited > 0) caused[last.record->rank] += waited;
    }
  }
  const auto slowest =
      std::ranges::max_element(caused, {}, [](auto& entry) { return entry.second; });
  if (slowest != caused.end()) {
    text += fmt::format("\n  slowest: rank {}; the others waited {:.6f} s each for it",
                        slowest->first, slowest->second / (ranks - 1) / 1e9);
  }
  return text;
}

}  // namespace cohort::detail
