// A data loader that yields this rank's share of each global batch.
#pragma once

#include <torch/data/dataloader.h>

#include <memory>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "cohort/torch/codec.hpp"
#include "cohort/torch/shard_sampler.hpp"
#include "cohort/world.hpp"

namespace cohort {
namespace detail {

// Collective. All ranks' rows, sorted by the sample that each belongs to. A sample of -1 marks a
// row to leave out. The rows are checked after they are gathered, so that all ranks throw or none
// does. This is a template so that an application can still declare a `Codec<at::Tensor>` of its
// own.
template <class Tensor>
Tensor gather_by_sample(const std::vector<Tensor>& results,
                        const std::vector<std::int64_t>& samples, const Communicator& comm,
                        const CallOptions& options) {
  const Tensor mine = results.empty() ? Tensor() : at::cat(at::atleast_1d(results));
  std::vector<at::Tensor> parts;
  std::vector<std::int64_t> all_samples;
  int next_rank = 0;
  for (const auto& [rows, numbers] : comm.all_gather_value(std::pair(mine, samples), options)) {
    const int rank = comm.to_world_rank(next_rank++);
    const std::int64_t count = rows.defined() ? rows.size(0) : 0;
    if (count != std::ssize(numbers)) {
      throw Error(c10::str("a loader's gather needs one row for each sample, but rank ", rank,
                           " got ", numbers.size(), " samples and passed ", count, " rows"),
                  rank);
    }
    if (count == 0) continue;
    const at::Tensor& first = parts.empty() ? rows : parts.front();
    if (rows.sizes().slice(1) != first.sizes().slice(1) || rows.dtype() != first.dtype()) {
      throw Error(c10::str("a loader's gather needs rows of one shape and type, but rank ", rank,
                           " passed ", rows.scalar_type(), rows.sizes(), " and an earlier rank ",
                           first.scalar_type(), first.sizes()),
                  rank);
    }
    parts.push_back(rows);
    all_samples.insert(all_samples.end(), numbers.begin(), numbers.end());
  }
  if (parts.empty()) return at::empty({0});
  const at::Tensor numbers = at::tensor(all_samples);
  const at::Tensor order = numbers.argsort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  std::ranges::sort(all_samples);
  const auto real = std::ranges::upper_bound(all_samples, -1);
  if (const auto twice = std::adjacent_find(real, all_samples.end()); twice != all_samples.end()) {
    throw Error(c10::str("a loader's gather got sample ", *twice,
                         " twice; the ranks' loaders need the same seed and epoch, and an order "
                         "without repeats"));
  }
  return at::cat(parts).index_select(0, order.slice(0, real - all_samples.begin()));
}

/// What a `ShardLoader` points to: libtorch's loader, with a position. Only `gather` is collective.
template <class Dataset>
class ShardLoaderImpl : public torch::data::StatelessDataLoader<Dataset, ShardSampler> {
  using Stateless = torch::data::StatelessDataLoader<Dataset, ShardSampler>;
  using Base = typename Stateless::super;

 public:
  // The base class's copy of the sampler is private, so it is left unused.
  ShardLoaderImpl(Dataset dataset, const ShardSampler& sampler,
                  torch::data::DataLoaderOptions loader)
      : Stateless(std::move(dataset), sampler, loader), shards_(sampler, ShardSampler::Linked()) {
    shards_.reset();
    shards_.move_to(shards_.own_position());
  }

  /// Starts the next pass. Unlike libtorch's, it also does so while workers are still fetching for
  /// a pass that was left early.
  auto begin() {
    this->shuttle_.drain();
    return Base::begin();
  }

  /// The epoch of the next batch. After a whole pass, that is the next epoch.
  [[nodiscard]] std::uint64_t epoch() const { return shards_.own_position().epoch; }

  /// The number of the next global batch that the training loop gets, however far workers have
  /// fetched ahead. Without `enforce_ordering`, some later ones may have been delivered already.
  [[nodiscard]] std::size_t batch() const { return shards_.own_position().batch; }

  /// Makes the next pass start at this batch of this epoch.
  void set_epoch(std::uint64_t epoch, std::size_t first_batch = 0) {
    shards_.assign({epoch, first_batch});
  }

  /// Writes `epoch()` and `batch()`, as a `ShardSampler` does. `torch::save(*loader, ...)` calls
  /// it.
  void save(torch::serialize::OutputArchive& archive) const {
    shards_.own_position().save(archive);
  }

  /// Resumes from where a loader or a `ShardSampler` was saved. Throws `Error` if the archive holds
  /// something else.
  void load(torch::serialize::InputArchive& archive) {
    shards_.assign(DataPosition::load(archive));
  }

  /// How many rows at the end of the latest batch are repeats that `Tail::pad` has added.
  [[nodiscard]] std::int64_t padding() const {
    const std::optional<EpochPass>& pass = shards_.pass_;
    if (!pass || pass->deliveries() == 0) return 0;
    return static_cast<std::int64_t>(pass->delivery(pass->deliveries() - 1).padding);
  }

  /// Collective. `results` has a row for each sample that the latest pass gave this rank, such as
  /// one tensor of predictions per batch. Returns all ranks' rows in the dataset's order, without
  /// the padding, on the CPU. Every rank throws `Error` if one's rows do not fit, or a sample came
  /// twice.
  [[nodiscard]] at::Tensor gather(const std::vector<at::Tensor>& results,
                                  const Communicator& comm = world(),
                                  const CallOptions& call = {}) const {
    std::vector<std::int64_t> samples;
    for (std::size_t n = 0; shards_.pass_ && n < shards_.pass_->deliveries(); ++n) {
      const EpochPass::Share& share = shards_.pass_->delivery(n);
      samples.insert(samples.end(), share.indices.begin(), share.indices.end() - share.padding);
      samples.insert(samples.end(), share.padding, -1);
    }
    return gather_by_sample(results, samples, comm, call);
  }

  friend torch::serialize::OutputArchive& operator<<(torch::serialize::OutputArchive& archive,
                                                     const ShardLoaderImpl& loader) {
    loader.save(archive);
    return archive;
  }

  friend torch::serialize::InputArchive& operator>>(torch::serialize::InputArchive& archive,
                                                    ShardLoaderImpl& loader) {
    loader.load(archive);
    return archive;
  }

 private:
  using Result = typename Base::Result;
  using Sequencer = torch::data::detail::sequencers::Sequencer<Result>;

  // libtorch hands its workers' batches to the training loop through a sequencer. This wrapper
  // tells the sampler of each batch that passes through.
  struct ReportingSequencer final : Sequencer {
    ReportingSequencer(std::unique_ptr<Sequencer> wrapped, ShardLoaderImpl& owner)
        : inner(std::move(wrapped)), loader(owner) {}

    std::optional<Result> next(typename Sequencer::ResultProducer produce) override {
      std::optional<Result> result = inner->next(std::move(produce));
      loader.shards_.deliver(result ? std::optional(result->sequence_number) : std::nullopt);
      return result;
    }

    std::unique_ptr<Sequencer> inner;
    ShardLoaderImpl& loader;
  };

  void reset() override {
    shards_.reset();
    Base::reset();  // NOLINT(bugprone-parent-virtual-call): the parent would reset its own copy.
    this->sequencer_ = std::make_unique<ReportingSequencer>(std::move(this->sequencer_), *this);
  }

  std::optional<std::vector<std::size_t>> get_batch_request() override {
    const std::size_t size = this->options_.batch_size;
    return this->options_.workers == 0 ? shards_.next(size) : shards_.fetch(size);
  }

  ShardSampler shards_;
};

}  // namespace detail

/// The result of `auto_dataloader`. It is the `std::unique_ptr` that `make_data_loader` returns,
/// whose `->` also reaches the members of `detail::ShardLoaderImpl`.
template <class Dataset>
class ShardLoader
    : public std::unique_ptr<torch::data::StatelessDataLoader<Dataset, ShardSampler>> {
  using Pointer = std::unique_ptr<torch::data::StatelessDataLoader<Dataset, ShardSampler>>;
  using Impl = detail::ShardLoaderImpl<Dataset>;

 public:
  /// A null pointer.
  ShardLoader(std::nullptr_t = nullptr) {}

  /// Throws `Error` for `drop_last`, with which libtorch would drop every share.
  ShardLoader(Dataset dataset, const ShardSampler& sampler, torch::data::DataLoaderOptions loader) {
    if (loader.drop_last()) throw Error("with a ShardSampler, use Tail::drop instead of drop_last");
    this->reset(new Impl(std::move(dataset), sampler, loader));
  }

  Impl& operator*() const { return dynamic_cast<Impl&>(Pointer::operator*()); }
  Impl* operator->() const { return &**this; }
};

/// The loader for a sampler of your own. `loader.batch_size()` is the global batch. Not collective.
/// Throws `Error` for `drop_last`, with which libtorch would drop every share; use `Tail::drop`.
template <class Dataset>
[[nodiscard]] ShardLoader<Dataset> auto_dataloader(Dataset dataset,
                                                   torch::data::DataLoaderOptions loader,
                                                   const ShardSampler& sampler) {
  return ShardLoader<Dataset>(std::move(dataset), sampler, loader);
}

/// Like `torch::data::make_data_loader`, with `loader.batch_size()` as the global batch, which the
/// ranks split without changing its size. Not collective. Throws `Error` if the dataset has no
/// size.
template <class Dataset>
[[nodiscard]] ShardLoader<Dataset> auto_dataloader(Dataset dataset,
                                                   torch::data::DataLoaderOptions loader,
                                                   SamplerOptions sampling = {}) {
  const std::optional<std::size_t> size = dataset.size();
  if (!size) throw Error("auto_dataloader needs a dataset that knows its size");
  if (loader.drop_last()) sampling.tail = Tail::drop;
  loader.drop_last(false);
  return auto_dataloader(std::move(dataset), loader,
                         ShardSampler(DistributedSampler(*size, sampling)));
}

/// Collective. The factor for this rank's mean loss that makes the ranks' average the mean over the
/// global batch. It is 1 where the shares are equal, and 0 for an empty one. Repeats that pad the
/// last batch count as samples, unless the loss and `local_size` leave out `loader->padding()`.
[[nodiscard]] inline double batch_weight(std::int64_t local_size,
                                         const Communicator& comm = world(),
                                         const CallOptions& options = {}) {
  const auto size = static_cast<double>(local_size);
  const double total = comm.all_reduce_value(size, Op::sum, options);
  return local_size == 0 ? 0 : size * comm.get_world_size() / total;
}

}  // namespace cohort
