// Records one rank's calls for the settings `trace` and `summary`. It exists only if one is on.
#pragma once

#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "os/deadline.hpp"
#include "tracing/record.hpp"

namespace cohort::detail {

/// Any thread may record.
class Tracer {
 public:
  struct Call {
    Operation operation;
    std::uint64_t bytes;
    std::string_view group;  ///< The same on all of its ranks, and on no others.
    std::uint64_t sequence;
    const char* file;
    int line;
  };

  /// The timeline starts now. It keeps the first `limit` events; after those only the totals grow.
  Tracer(int rank, std::string host, std::optional<std::string> path, std::size_t limit);

  /// Where the timeline goes, if one is wanted.
  [[nodiscard]] const std::optional<std::string>& path() const { return path_; }

  /// These end now.
  void record_call(const Call& call, Clock::time_point start);
  void record_tensor(std::string_view name, Operation operation, Clock::time_point submitted,
                     Clock::time_point start);

  /// Hands over what was recorded, with the calls in the order in which they began.
  [[nodiscard]] Record take();

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  bool has_room();
  std::uint32_t intern(std::string_view text);

  std::optional<std::string> path_;
  std::mutex mutex_;
  std::size_t limit_;
  Record record_;
  std::unordered_map<std::string, std::uint32_t, Hash, std::equal_to<>> index_;
};

}  // namespace cohort::detail
