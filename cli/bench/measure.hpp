// Times one operation at one size, and checks its result.
#pragma once

#include <cstdint>
#include <optional>

#include "cohort/communicator.hpp"

namespace cohort::bench {

enum class Memory : std::uint8_t { host, allocate, device };

struct Plan {
  Operation operation = Operation::all_reduce;
  DataType type = DataType::float32;
  Op op = Op::sum;
  int root = 0;
  Memory memory = Memory::host;
  std::size_t bytes = 0;  ///< Of the larger buffer, as in nccl-tests.
  int warmup = 0;
  std::optional<int> iterations{};  ///< Unset: what fits in about 0.1 s, from 5 to 2,000.
};

/// Times are in microseconds. One call's time is that of its slowest rank.
struct Result {
  std::size_t bytes = 0;  ///< The plan's, rounded down to whole blocks.
  std::size_t count = 0;  ///< Elements in one block.
  int iterations = 0;
  double mean = 0;
  double min = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
  double algorithm_bandwidth = 0;  ///< GB/s: bytes over the mean time.
  double bus_bandwidth = 0;        ///< The same, scaled to what one rank's link carries.
  std::uint64_t wrong = 0;         ///< Elements, on all ranks, after the last call.
};

[[nodiscard]] bool is_reduction(Operation operation);
[[nodiscard]] bool has_root(Operation operation);

/// Collective. None if the size gives a block no element.
[[nodiscard]] std::optional<Result> measure(const Communicator& comm, const Plan& plan);

}  // namespace cohort::bench
