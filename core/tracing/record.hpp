// What one rank records, in the form in which it travels to rank 0.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "cohort/types.hpp"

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

using Totals = std::array<Total, COHORT_SEND_RECV + 1>;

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

}  // namespace cohort::detail
