// Keeps the last and the best checkpoints of a run, each with what it takes to resume there.
// docs/checkpoints.md is its manual.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cohort/sharded.hpp"

namespace cohort {

/// Where a run stands. All but `random_state` is the same on every rank.
struct RunProgress {
  std::uint64_t step = 0;   ///< It names the checkpoint, and orders it among the others.
  std::uint64_t epoch = 0;  ///< With `batch`, the sampler's position: the next global batch.
  std::uint64_t batch = 0;
  std::optional<double> score{};  ///< Higher is better, so pass a loss negated. NaN counts as none.
  /// This rank's own bytes. After a load it is empty on a rank that the saving job did not have.
  std::string random_state{};
};

/// Which checkpoints stay after a save: the last ones, and the best ones too.
struct CheckpointOptions {
  std::size_t keep_last = 2;
  std::size_t keep_best = 0;
  bool in_background = false;  ///< `save` copies this rank's part, and returns.
};

/// The checkpoints in the folders `step-<number>` below one root. It removes the folders that it
/// does not keep, with all that they hold. Every method is collective, first waits for a save in
/// the background, and throws as `save_sharded` and `load_sharded` do.
class COHORT_API CheckpointManager {
 public:
  /// Not collective. Throws `Error` if the options would keep nothing.
  explicit CheckpointManager(std::filesystem::path root, const CheckpointOptions& options = {},
                             const Communicator& comm = world());

  /// Saves the shards and the progress, and returns their folder. Older checkpoints are removed
  /// only once it is whole. Throws `Error` if the root has a later step, which a resumed run would
  /// take.
  std::filesystem::path save(const RunProgress& progress, const std::vector<Shard>& shards,
                             const CallOptions& options = {});

  /// Returns once the last save is on disk.
  void wait();

  /// The checkpoint with the highest step, if there is any. An interrupted save does not count.
  [[nodiscard]] std::optional<std::filesystem::path> latest(const CallOptions& options = {});

  /// The one with the highest score, if any has a score. Of equals, it is the earliest.
  [[nodiscard]] std::optional<std::filesystem::path> best(const CallOptions& options = {});

  /// Fills the shards from a folder that `save` has written, and returns its progress.
  RunProgress load(const std::filesystem::path& folder, const std::vector<Shard>& shards = {},
                   const CallOptions& options = {});

 private:
  std::filesystem::path root_;
  CheckpointOptions options_;
  Communicator comm_;
  PendingSave pending_;
};

}  // namespace cohort
