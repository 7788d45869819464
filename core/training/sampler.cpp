// DistributedSampler, and the functions through which a data loader reports its passes over one.
#include "cohort/sampler.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cohort/detail/loader_passes.hpp"
#include "cohort/parallel.hpp"
#include "cohort/world.hpp"
#include "group/access.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"
#include "training/shuffle.hpp"

namespace cohort {

// Looks samples up in an epoch's order, without listing all of it: a rank needs only its share.
struct detail::SamplerView {
  const DistributedSampler& sampler;
  const std::size_t count = sampler.count_;
  const SamplerOptions& options = sampler.options_;
  const bool is_weighted = !sampler.cumulative_weights_.empty();
  const bool is_shuffled = !is_weighted && options.shuffle.value_or(sampler.given_order_.empty());

  [[nodiscard]] std::vector<std::size_t> samples_at(std::vector<std::size_t> positions,
                                                    std::uint64_t epoch) const {
    if (is_shuffled) look_up_shuffled(positions, count, {options.seed, epoch});
    return unshuffled_samples_at(std::move(positions), epoch);
  }

  [[nodiscard]] std::vector<std::size_t> unshuffled_samples_at(std::vector<std::size_t> positions,
                                                               std::uint64_t epoch) const {
    if (!sampler.given_order_.empty()) {
      for (std::size_t& position : positions) position = sampler.given_order_[position];
    } else if (const auto& sums = sampler.cumulative_weights_; is_weighted) {
      const EpochRandom random(options.seed, epoch);
      for (std::size_t& position : positions) {
        position = std::ranges::upper_bound(sums, random.fraction_at(position)) - sums.begin();
      }
    }
    return positions;
  }
};

namespace {

using detail::SamplerView;

// Null outside a scope, and in a forked child of a rank.
detail::Group* usable_world() try {
  return is_initialized() ? &detail::Access::group(detail::current()) : nullptr;
} catch (const Error&) {
  return nullptr;
}

// Deals the positions of an order to the ranks in turn, and keeps this rank's.
struct Dealer {
  std::size_t rank;
  std::size_t ranks;

  explicit Dealer(const SamplerOptions& options)
      : rank(options.rank ? *options.rank : get_rank()),
        ranks(options.world_size ? *options.world_size : get_world_size()) {
    if (!options.rank) detail::Access::group(world()).job().require_real_world();
  }

  [[nodiscard]] std::size_t rounded(std::size_t count, Tail tail) const {
    if (tail == Tail::exact || count % ranks == 0) return count;
    return count - (count % ranks) + (tail == Tail::pad ? ranks : 0);
  }

  // How many of the positions from `begin` up to `end` are this rank's.
  [[nodiscard]] std::size_t share(std::size_t begin, std::size_t end) const {
    return ((end + ranks - 1 - rank) / ranks) - ((begin + ranks - 1 - rank) / ranks);
  }

  // Lists them. Those past the order's `count` wrap around, which is what pads it.
  [[nodiscard]] std::vector<std::size_t> deal(std::size_t begin, std::size_t end,
                                              std::size_t count) const {
    std::vector<std::size_t> positions;
    positions.reserve(share(begin, end));
    for (auto at = begin + ((rank + ranks - (begin % ranks)) % ranks); at < end; at += ranks) {
      positions.push_back(at < count ? at : at % count);
    }
    return positions;
  }
};

}  // namespace

DistributedSampler::DistributedSampler(std::size_t count, const SamplerOptions& options)
    : count_(count), options_(options) {
  if (count > given_order_.max_size()) {
    throw Error(
        fmt::format("DistributedSampler: {} samples are too many to list; was the count "
                    "negative?",
                    count));
  }
  if (options.rank.has_value() != options.world_size.has_value()) {
    throw Error("DistributedSampler: set both rank and world_size, or neither");
  }
  if (options.rank && (*options.rank < 0 || *options.rank >= *options.world_size)) {
    throw Error(fmt::format("DistributedSampler: there is no rank {} in a world of {}",
                            *options.rank, *options.world_size));
  }
}

DistributedSampler DistributedSampler::from_order(std::vector<std::size_t> order,
                                                  const SamplerOptions& options) {
  DistributedSampler sampler(order.size(), options);
  sampler.given_order_ = std::move(order);
  return sampler;
}

DistributedSampler DistributedSampler::from_weights(const std::vector<double>& weights,
                                                    std::size_t draws,
                                                    const SamplerOptions& options) {
  DistributedSampler sampler(draws, options);
  double total = 0;
  for (const double weight : weights) {
    if (weight < 0 || !std::isfinite(total + weight)) {
      throw Error(fmt::format(
          "DistributedSampler: weight {} is {}; weights must not be negative, and must have a "
          "finite sum",
          sampler.cumulative_weights_.size(), weight));
    }
    sampler.cumulative_weights_.push_back(total += weight);
  }
  if (total == 0) throw Error("DistributedSampler: no sample has a weight above 0");
  // The last sum becomes exactly 1, which every draw is below.
  for (double& sum : sampler.cumulative_weights_) sum /= total;
  return sampler;
}

std::vector<std::size_t> DistributedSampler::order(std::uint64_t epoch) const {
  const SamplerView view{*this};
  std::vector<std::size_t> positions(count_);
  std::iota(positions.begin(), positions.end(), std::size_t{0});
  if (view.is_shuffled) detail::shuffle_order(positions, {options_.seed, epoch});
  return view.unshuffled_samples_at(std::move(positions), epoch);
}

std::size_t DistributedSampler::size() const {
  const Dealer dealer(options_);
  return dealer.share(0, dealer.rounded(count_, options_.tail));
}

std::vector<std::size_t> DistributedSampler::indices(std::uint64_t epoch,
                                                     std::size_t consumed) const {
  if (consumed >= count_) return {};
  const Dealer dealer(options_);
  // A share that is the whole order can be shuffled where it lies.
  if (dealer.ranks == 1 && consumed == 0) return order(epoch);
  const std::size_t end = consumed + dealer.rounded(count_ - consumed, options_.tail);
  return SamplerView{*this}.samples_at(dealer.deal(consumed, end, count_), epoch);
}

std::vector<Batch> DistributedSampler::batches(std::uint64_t epoch, std::size_t global_size,
                                               std::size_t first) const {
  if (global_size == 0) throw Error("DistributedSampler: a global batch cannot be empty");
  const Dealer dealer(options_);
  if (global_size < dealer.ranks && options_.tail != Tail::exact) {
    throw Error(
        fmt::format("DistributedSampler: a global batch of {} leaves some of the {} ranks "
                    "without a sample; enlarge it, or use Tail::exact",
                    global_size, dealer.ranks));
  }
  const bool keeps_short = count_ % global_size != 0 && options_.tail != Tail::drop;
  const std::size_t batch_count = (count_ / global_size) + (keeps_short ? 1 : 0);
  if (first >= batch_count) return {};

  // The batches follow each other without gaps, and only the last can be short.
  const std::size_t last_begin = (batch_count - 1) * global_size;
  std::size_t last_size = std::min(global_size, count_ - last_begin);
  if (options_.tail == Tail::pad) {
    last_size = std::min(global_size, dealer.rounded(last_size, Tail::pad));
  }
  const std::vector<std::size_t> samples = SamplerView{*this}.samples_at(
      dealer.deal(first * global_size, last_begin + last_size, count_), epoch);

  std::vector<Batch> shares;
  shares.reserve(batch_count - first);
  auto next = samples.begin();
  for (std::size_t batch = first; batch < batch_count; ++batch) {
    const std::size_t begin = batch * global_size;
    const std::size_t length = begin == last_begin ? last_size : global_size;
    const auto end = next + static_cast<std::ptrdiff_t>(dealer.share(begin, begin + length));
    shares.push_back({{next, end}, length});
    next = end;
  }
  return shares;
}

std::uint64_t detail::current_moment(const DistributedSampler& sampler) {
  const SamplerView view{sampler};
  if (!view.is_weighted && !view.is_shuffled) return 0;
  Group* const world = usable_world();
  // Another thread may be reading ahead of the training loop, at a pace of its own.
  if (world == nullptr || this_thread_id() != ::getpid()) return 0;
  const Dealer dealer(view.options);
  if (dealer.ranks == 1) return 0;

  // The sampler does not say which group it divides the samples among, so this takes every group in
  // which this rank has the same rank and size.
  std::uint64_t moment = 0;
  auto groups = world->job().subgroups();
  groups.push_back(world->shared_from_this());
  for (const std::shared_ptr<Group>& group : groups) {
    const Topology& topology = group->topology();
    const int rank = topology.size() == get_world_size() ? get_rank() : topology.rank;
    const bool fits =
        std::cmp_equal(topology.size(), dealer.ranks) && std::cmp_equal(rank, dealer.rank);
    if (!fits || group->recorder().is_coordinator()) continue;
    if (!group->is_idle()) return 0;
    moment += stable_hash(fmt::format("{} {} calls", group->recorder().entered(), topology.id));
  }
  return moment;
}

void detail::report_pass(const DistributedSampler& sampler, const LoaderPass& pass, bool is_quiet) {
  Group* const world = usable_world();
  if (world == nullptr) return;
  const SamplerView view{sampler};
  const std::uint64_t loader = stable_hash(fmt::format(
      "{} {} {} {} {}", view.count, view.options.seed, static_cast<int>(view.options.tail),
      Dealer(view.options).ranks, pass.global_size));
  world->job().control.send(
      PassReport{loader, pass.moment, pass.epoch, pass.first_batch, is_quiet});
}

std::size_t detail::count_padding(const DistributedSampler& sampler, std::size_t global_size,
                                  std::size_t number, const Batch& share) {
  const SamplerView view{sampler};
  const std::size_t end = (number * global_size) + share.global_size;
  return end > view.count ? Dealer(view.options).share(view.count, end) : 0;
}

}  // namespace cohort
