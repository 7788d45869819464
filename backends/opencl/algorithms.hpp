// Carries out calls as messages between the ranks, once the host can reach their buffers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/opencl/messenger.hpp"
#include "cohort/host.hpp"

namespace cohort::opencl {

/// The ranks of one communicator.
struct Members {
  Host host;
  std::uint64_t id;  ///< The same on all of them, and different for each communicator.
  std::vector<int> world_ranks;
};

/// A copy of a `Call`, which is itself valid only while it is being submitted.
struct SavedCall {
  SavedCall(const Call& call, int ranks);

  Operation operation;
  Op op;
  double scale;  ///< 0 for none.
  int root;
  int peer;  ///< Of a send or a receive.
  ConstBuffer input;
  Buffer output;
  std::size_t block_count;
  std::vector<std::size_t> input_counts;  ///< By rank, for an operation that splits the buffer.
  std::vector<std::size_t> output_counts;
};

/// Runs a batch to its end: the collectives one after another, and the transfers beside them.
/// `scratch` is working memory, which the caller keeps for the next batch.
void run_batch(std::span<const SavedCall> calls, const Members& members, Messenger& messenger,
               std::vector<std::byte>& scratch);

}  // namespace cohort::opencl
