// Records one rank's calls for the settings `trace` and `summary`. It exists only if one is on.
#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "call/request.hpp"
#include "call/topology.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

/// Times are nanoseconds on the rank's own steady clock. Texts are indices into
/// `TraceRecord::texts`.
struct CallEvent {
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::uint64_t bytes = 0;
  std::uint64_t sequence = 0;  ///< With `group`, it finds the same collective on the other ranks.
  std::uint32_t group = 0;
  std::uint32_t file = 0;
  std::int32_t line = 0;
  Operation operation = Operation::barrier;
};

/// One of the Coordinator's named operations.
struct TensorEvent {
  std::int64_t submitted = 0;
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::uint32_t name = 0;
  Operation operation = Operation::all_reduce;
};

struct Total {
  std::uint64_t calls = 0;
  std::uint64_t bytes = 0;
  std::int64_t nanoseconds = 0;
};

using Totals = std::array<Total, operation_traits.size()>;

/// What one rank has recorded, in the form in which it travels to rank 0.
struct TraceRecord {
  int rank = 0;
  std::string hostname;
  std::int64_t origin = 0;    ///< The job's start, the same instant on every rank.
  std::uint64_t dropped = 0;  ///< Events past the limit. The totals still count them.
  Totals totals{};
  std::vector<std::string> texts;
  std::vector<CallEvent> calls;
  std::vector<TensorEvent> tensors;

  auto fields() { return std::tie(rank, hostname, origin, dropped, totals, texts, calls, tensors); }
};

/// Any thread may record.
class Tracer {
 public:
  /// How many events each rank keeps. After those, only the totals grow.
  static std::size_t event_limit(int world_size);

  /// The timeline starts now.
  Tracer(const Placement& placement, std::optional<std::string> path);

  /// Where the timeline goes, if one is wanted.
  [[nodiscard]] const std::optional<std::string>& path() const { return path_; }

  /// Both record something that ends now. `group` is a `Topology::id`, and `sequence` is the
  /// call's number in its queue.
  void record_call(const Request& request, std::string_view group, std::uint64_t sequence,
                   Clock::time_point start);
  void record_tensor(std::string_view name, Operation operation, Clock::time_point submitted,
                     Clock::time_point start);

  /// Hands over what was recorded, with the calls in the order in which they began.
  [[nodiscard]] TraceRecord take();

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  bool has_room();
  std::uint32_t intern(std::string_view text);

  std::optional<std::string> path_;
  std::mutex mutex_;
  std::size_t limit_;
  TraceRecord record_;
  std::unordered_map<std::string, std::uint32_t, Hash, std::equal_to<>> index_;
};

}  // namespace cohort::detail
