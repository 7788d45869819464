#include "cohort/sampler.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cohort/world.hpp"
#include "training/job.hpp"

namespace cohort {
namespace {

// SplitMix64. The standard's shuffle and distributions differ between libraries, so they are out.
class Random {
 public:
  Random(std::uint64_t seed, std::uint64_t epoch) : state_(seed) {
    // Two rounds of mixing keep (seed, epoch + 1) apart from (seed + 1, epoch).
    state_ = next() + epoch;
    state_ = next();
  }

  std::uint64_t below(std::uint64_t limit) {
    const std::uint64_t biased = (0 - limit) % limit;
    for (;;) {
      if (const std::uint64_t value = next(); value >= biased) return value % limit;
    }
  }

  double fraction() { return static_cast<double>(next() >> 11U) * 0x1p-53; }

 private:
  std::uint64_t next() {
    std::uint64_t value = state_ += 0x9E3779B97F4A7C15U;
    value = (value ^ (value >> 30U)) * 0xBF58476D1CE4E5B9U;
    value = (value ^ (value >> 27U)) * 0x94D049BB133111EBU;
    return value ^ (value >> 31U);
  }

  std::uint64_t state_;
};

// One rank's view of the positions in an order.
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

  // Positions past the order's end wrap around, which is what pads it.
  [[nodiscard]] std::vector<std::size_t> take(const std::vector<std::size_t>& order,
                                              std::size_t begin, std::size_t end) const {
    std::vector<std::size_t> taken;
    taken.reserve(((end - begin) / ranks) + 1);
    for (auto at = begin + ((rank + ranks - (begin % ranks)) % ranks); at < end; at += ranks) {
      taken.push_back(order[at % order.size()]);
    }
    return taken;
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
  Random random(options_.seed, epoch);
  std::vector<std::size_t> samples = given_order_;
  samples.resize(count_);
  if (const auto& sums = cumulative_weights_; !sums.empty()) {
    for (std::size_t& sample : samples) {
      sample = std::upper_bound(sums.begin(), sums.end(), random.fraction()) - sums.begin();
    }
    return samples;
  }
  if (given_order_.empty()) std::iota(samples.begin(), samples.end(), std::size_t{0});
  if (options_.shuffle.value_or(given_order_.empty())) {
    for (std::size_t left = count_; left > 1; --left) {
      std::swap(samples[left - 1], samples[random.below(left)]);
    }
  }
  return samples;
}

std::size_t DistributedSampler::size() const {
  const Dealer dealer(options_);
  return (dealer.rounded(count_, options_.tail) + dealer.ranks - 1 - dealer.rank) / dealer.ranks;
}

std::vector<std::size_t> DistributedSampler::indices(std::uint64_t epoch,
                                                     std::size_t consumed) const {
  if (consumed >= count_) return {};
  const Dealer dealer(options_);
  const std::size_t left = dealer.rounded(count_ - consumed, options_.tail);
  return dealer.take(order(epoch), consumed, consumed + left);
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
  const std::vector<std::size_t> samples = order(epoch);
  std::vector<Batch> shares;
  for (std::size_t batch = first; batch < batch_count; ++batch) {
    const std::size_t begin = batch * global_size;
    std::size_t length = std::min(global_size, count_ - begin);
    if (options_.tail == Tail::pad)
      length = std::min(global_size, dealer.rounded(length, Tail::pad));
    shares.push_back({dealer.take(samples, begin, begin + length), length});
  }
  return shares;
}

}  // namespace cohort
