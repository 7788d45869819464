// Decides which samples each rank reads. docs/training.md has examples.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "cohort/constants.h"

namespace cohort {
namespace detail {
struct SamplerView;
}

/// What happens if the number of ranks does not divide the number of samples.
enum class Tail : std::uint8_t {
  pad,    ///< The first samples are repeated until every rank has as many.
  drop,   ///< The last samples are left out.
  exact,  ///< Each sample is used once, so some ranks get one fewer. Use it for evaluation.
};

/// How a `DistributedSampler` orders the samples and divides them among the ranks.
struct SamplerOptions {
  /// Whether each epoch has a different random order. The default is true, except for `from_order`.
  std::optional<bool> shuffle{};
  std::uint64_t seed = 0;  ///< The same on every rank.
  Tail tail = Tail::pad;

  /// Set both to divide the samples among ranks other than the world's, such as a group's. If they
  /// are unset, each call uses the world of the job that this process is in at that time. Outside a
  /// job, the call throws `Error` if a launcher has announced several ranks.
  std::optional<int> rank{};
  std::optional<int> world_size{};
};

/// One rank's share of a global batch.
struct Batch {
  std::vector<std::size_t> indices;  ///< May be empty under `Tail::exact`.
  std::size_t global_size = 0;       ///< The number of samples on all ranks together.
};

/// Divides each epoch's order of samples among the ranks: position p goes to rank p % world size.
/// The order depends on the seed and the epoch alone, not on the number of ranks or the standard
/// library. Nothing here communicates, and bad arguments throw `Error`.
class COHORT_API DistributedSampler {
 public:
  /// A sampler of the indices from 0 to `count` - 1.
  explicit DistributedSampler(std::size_t count, const SamplerOptions& options = {});

  /// Shards an order of your own, which is the same on every rank. It is not shuffled by default.
  [[nodiscard]] static DistributedSampler from_order(std::vector<std::size_t> order,
                                                     const SamplerOptions& options = {});

  /// Each epoch draws `draws` samples with replacement, sample i in proportion to `weights[i]`.
  [[nodiscard]] static DistributedSampler from_weights(const std::vector<double>& weights,
                                                       std::size_t draws,
                                                       const SamplerOptions& options = {});

  /// The number of indices that this rank gets in a whole epoch.
  [[nodiscard]] std::size_t size() const;

  /// This rank's indices. To resume within an epoch, pass the number of samples that all ranks
  /// together have `consumed`; the number of ranks may have changed since.
  [[nodiscard]] std::vector<std::size_t> indices(std::uint64_t epoch = 0,
                                                 std::size_t consumed = 0) const;

  /// This rank's share of each global batch, from batch `first` on. All ranks get the same number
  /// of batches, and a full one holds exactly `global_size` samples on any number of ranks. A short
  /// last batch is dropped, kept or padded, as `tail` says. Padding stops once the batch is full or
  /// divides evenly among the ranks.
  [[nodiscard]] std::vector<Batch> batches(std::uint64_t epoch, std::size_t global_size,
                                           std::size_t first = 0) const;

 private:
  friend struct detail::SamplerView;

  [[nodiscard]] std::vector<std::size_t> order(std::uint64_t epoch) const;

  std::size_t count_;
  SamplerOptions options_;
  std::vector<std::size_t> given_order_;
  std::vector<double> cumulative_weights_;
};

}  // namespace cohort
