// Prints the samples that each kind of DistributedSampler deals, for several seeds, epochs and
// numbers of ranks. Every release must print the same. It uses only what release 1.0 has.
#include <cohort/sampler.hpp>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <vector>

namespace {

using cohort::DistributedSampler;

void print_indices(const std::vector<std::size_t>& indices) {
  for (const std::size_t index : indices) std::cout << ' ' << index;
  std::cout << '\n';
}

void print_epochs(const char* kind, const DistributedSampler& sampler) {
  for (const std::uint64_t epoch : {0ULL, 1ULL, 1ULL << 40}) {
    std::cout << kind << ", epoch " << epoch << ':';
    print_indices(sampler.indices(epoch));
    std::cout << "after 10 samples:";
    print_indices(sampler.indices(epoch, 10));
    for (const cohort::Batch& batch : sampler.batches(epoch, 16)) {
      std::cout << "batch of " << batch.global_size << ':';
      print_indices(batch.indices);
    }
  }
}

void print_samplers(const cohort::SamplerOptions& options) {
  constexpr std::size_t count = 101;
  std::vector<std::size_t> reversed(count);
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  const std::vector<double> weights(reversed.begin(), reversed.end());
  print_epochs("shuffled", DistributedSampler(count, options));
  print_epochs("ordered", DistributedSampler::from_order(reversed, options));
  print_epochs("weighted", DistributedSampler::from_weights(weights, 50, options));
}

}  // namespace

int main() {
  for (const std::uint64_t seed : {0ULL, 42ULL, ~0ULL}) {
    for (const cohort::Tail tail : {cohort::Tail::pad, cohort::Tail::drop, cohort::Tail::exact}) {
      for (const int ranks : {1, 3}) {
        for (int rank = 0; rank < ranks; ++rank) {
          std::cout << "seed " << seed << ", tail " << static_cast<int>(tail) << ", rank " << rank
                    << " of " << ranks << '\n';
          print_samplers({.seed = seed, .tail = tail, .rank = rank, .world_size = ranks});
        }
      }
    }
  }
}
