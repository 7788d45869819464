#include "cohort/sampler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cohort/world.hpp"
#include "training/job_helpers.hpp"
#include "training/shuffle.hpp"

namespace cohort {
namespace {

// One epoch's order. It is never listed as a whole, since a rank needs only its share.
struct EpochOrder {
  std::size_t count;
  const SamplerOptions& options;
  const std::vector<std::size_t>& given;
  const std::vector<double>& cumulative_weights;
  std::uint64_t epoch;

  [[nodiscard]] bool is_shuffled() const {
    return cumulative_weights.empty() && options.shuffle.value_or(given.empty());
  }

  [[nodiscard]] std::vector<std::size_t> samples_at(std::vector<std::size_t> positions) const {
    if (is_shuffled()) detail::look_up_shuffled(positions, count, {options.seed, epoch});
    return samples_of(std::move(positions));
  }

  // The samples at these positions of the unshuffled order.
  [[nodiscard]] std::vector<std::size_t> samples_of(std::vector<std::size_t> positions) const {
    if (!given.empty()) {
      for (std::size_t& position : positions) position = given[position];
    } else if (const auto& sums = cumulative_weights; !sums.empty()) {
      const detail::EpochRandom random(options.seed, epoch);
      for (std::size_t& position : positions) {
        position = std::ranges::upper_bound(sums, random.fraction_at(position)) - sums.begin();
      }
    }
    return positions;
  }
};

// Deals the positions of an order to the ranks in turn, and keeps this rank's.
struct Dealer {
  std::size_t rank;
  std::size_t ranks;

  explicit Dealer(const SamplerOptions& options)
      : rank(options.rank ? *options.rank : get_rank()),
        ranks(options.world_size ? *options.world_size : get_world_size()) {
    if (!options.rank) detail::require_real_world(world());
  }

  [[nodiscard]] std::size_t rounded(std::size_t count, Tail tail) const {
    if (tail == Tail::exact || count % ranks == 0) return count;
    return count - (count % ranks) + (tail == Tail::pad ? ranks : 0);
  }

  // How many of the positions from `begin` up to `end` are this rank's.
  [[nodiscard]] std::size_t share(std::size_t begin, std::size_t end) const {
    return ((end + ranks - 1 - rank) / ranks) - ((begin + ranks - 1 - rank) / ranks);
  }

  // Appends them. Those past the order's `count` wrap around, which is what pads it.
  void deal(std::size_t begin, std::size_t end, std::size_t count,
            std::vector<std::size_t>& positions) const {
    for (auto at = begin + ((rank + ranks - (begin % ranks)) % ranks); at < end; at += ranks) {
      positions.push_back(at < count ? at : at % count);
    }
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
  const EpochOrder whole{count_, options_, given_order_, cumulative_weights_, epoch};
  if (whole.is_shuffled()) {
    return whole.samples_of(detail::shuffled_order<std::size_t>(count_, {options_.seed, epoch}));
  }
  std::vector<std::size_t> positions(count_);
  std::iota(positions.begin(), positions.end(), std::size_t{0});
  return whole.samples_of(std::move(positions));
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
  std::vector<std::size_t> positions;
  positions.reserve(dealer.share(consumed, end));
  dealer.deal(consumed, end, count_, positions);
  return EpochOrder{count_, options_, given_order_, cumulative_weights_, epoch}.samples_at(
      std::move(positions));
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
  std::vector<std::size_t> positions;
  positions.reserve(dealer.share(first * global_size, last_begin + last_size));
  dealer.deal(first * global_size, last_begin + last_size, count_, positions);
  const std::vector<std::size_t> samples =
      EpochOrder{count_, options_, given_order_, cumulative_weights_, epoch}.samples_at(
          std::move(positions));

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

}  // namespace cohort
