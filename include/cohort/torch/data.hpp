// A data loader that yields this rank's share of each global batch.
#pragma once

#include <torch/data/dataloader.h>
#include <torch/data/samplers/base.h>
#include <torch/data/samplers/serialize.h>
#include <torch/serialize/archive.h>

#include <optional>
#include <utility>
#include <vector>

#include "cohort/sampler.hpp"
#include "cohort/world.hpp"

namespace cohort {

/// A `DistributedSampler` as a libtorch sampler. The batch size that it is asked for is the global
/// one. Each pass over the loader is the next epoch, and an empty share is skipped. Pass it to
/// `auto_dataloader`.
class ShardSampler : public torch::data::samplers::Sampler<> {
 public:
  /// To resume, name the first pass's epoch and the batch at which it starts.
  explicit ShardSampler(DistributedSampler sampler, std::uint64_t epoch = 0,
                        std::size_t first_batch = 0)
      : sampler_(std::move(sampler)), epoch_(epoch), next_(first_batch) {}

  /// Moves on to the next epoch, unless this one has not begun. Throws `Error` for a new size.
  void reset(std::optional<std::size_t> new_size = std::nullopt) override {
    if (new_size) throw Error("a ShardSampler cannot change its size");
    if (!batches_) return;
    batches_.reset();
    ++epoch_;
    next_ = 0;
    is_over_ = false;
  }

  /// This rank's share of the next global batch, or nothing at the end of the epoch.
  std::optional<std::vector<std::size_t>> next(std::size_t global_size) override {
    if (!batches_) batches_ = sampler_.batches(epoch_, global_size);
    while (next_ < batches_->size()) {
      std::vector<std::size_t>& indices = (*batches_)[next_++].indices;
      if (!indices.empty()) return std::move(indices);
    }
    is_over_ = true;
    return std::nullopt;
  }

  /// Writes the epoch and the number of the next batch; after a whole pass, the next epoch's first.
  /// A loader with workers has fetched ahead of the training loop.
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("epoch", c10::IValue(static_cast<std::int64_t>(epoch_ + (is_over_ ? 1 : 0))));
    archive.write("batch", c10::IValue(static_cast<std::int64_t>(is_over_ ? 0 : next_)));
  }

  /// Goes on from where `save` was called.
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("epoch", value);
    epoch_ = value.toInt();
    archive.read("batch", value);
    next_ = value.toInt();
    is_over_ = false;
    batches_.reset();
  }

 private:
  DistributedSampler sampler_;
  std::uint64_t epoch_;
  std::size_t next_;
  bool is_over_ = false;
  std::optional<std::vector<Batch>> batches_;
};

/// The loader for a sampler of your own. `loader.batch_size()` is the global batch. Not collective.
/// Throws `Error` for `drop_last`, with which libtorch would drop every share; use `Tail::drop`.
template <class Dataset>
[[nodiscard]] auto auto_dataloader(Dataset dataset, torch::data::DataLoaderOptions loader,
                                   ShardSampler sampler) {
  if (loader.drop_last()) throw Error("with a ShardSampler, use Tail::drop instead of drop_last");
  return torch::data::make_data_loader(std::move(dataset), std::move(sampler), loader);
}

/// Like `torch::data::make_data_loader`, with `loader.batch_size()` as the global batch, which the
/// ranks split without changing its size. Not collective. Throws `Error` if the dataset has no
/// size.
template <class Dataset>
[[nodiscard]] auto auto_dataloader(Dataset dataset, torch::data::DataLoaderOptions loader,
                                   SamplerOptions sampling = {}) {
  const std::optional<std::size_t> size = dataset.size();
  if (!size) throw Error("auto_dataloader needs a dataset that knows its size");
  if (loader.drop_last()) sampling.tail = Tail::drop;
  loader.drop_last(false);
  return auto_dataloader(std::move(dataset), loader,
                         ShardSampler(DistributedSampler(*size, sampling)));
}

/// Collective. The factor for this rank's mean loss that makes the ranks' average the mean over the
/// global batch. It is 1 where the shares are equal, and 0 for an empty one.
[[nodiscard]] inline double batch_weight(std::int64_t local_size,
                                         const Communicator& comm = world(),
                                         const CallOptions& options = {}) {
  const auto size = static_cast<double>(local_size);
  const double total = comm.all_reduce_value(size, Op::sum, options);
  return local_size == 0 ? 0 : size * comm.get_world_size() / total;
}

}  // namespace cohort
