// Records one rank's calls for the settings `trace` and `summary`. It exists only if one is on.
#pragma once

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "call/request.hpp"
#include "call/topology.hpp"
#include "os/deadline.hpp"
#include "tracing/record.hpp"

namespace cohort::detail {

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
