// The helpers that compare or combine what all replicas hold.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "call/packing.hpp"
#include "call/validation.hpp"
#include "cohort/call_batch.hpp"
#include "cohort/detail/replicas.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "cohort/helpers.hpp"
#include "group/access.hpp"
#include "os/text.hpp"

namespace cohort {
namespace {

std::uint64_t hash_of(const void* data, std::size_t bytes) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), bytes});
}

bool same_everywhere(const Communicator& comm, std::uint64_t value, const CallOptions& options) {
  std::array extremes{value, ~value};
  comm.all_reduce(extremes, Op::max, options);
  return extremes[0] == ~extremes[1];
}

// Collective. Tied weights may be listed twice or overlap, and a batch cannot hold both. The ranks
// must batch alike, so they all make single calls if any has such buffers.
void broadcast_in_batches(std::span<const Buffer> buffers, int root, const Communicator& comm,
                          const CallOptions& options) {
  if (buffers.empty()) return;
  const bool overlaps = comm.all_reduce_value(detail::any_overlap(buffers), Op::max, options);
  const std::size_t most = overlaps ? 1 : COHORT_BATCH_LIMIT;
  while (!buffers.empty()) {
    const std::size_t count = std::min(most, buffers.size());
    CallBatch batch(comm);
    for (const Buffer& buffer : buffers.first(count)) batch.broadcast(buffer, root);
    batch.run(options);
    buffers = buffers.subspan(count);
  }
}

}  // namespace

void detail::require_agreement(const Communicator& comm, std::string_view caller,
                               const std::vector<std::string>& items, const CallOptions& options) {
  if (same_everywhere(comm, stable_hash(encode(items)), options)) return;

  const auto all = comm.all_gather_value(items, options);
  const auto other = std::ranges::find_if(all, [&](const auto& list) { return list != all[0]; });
  if (other == all.end()) throw Error(fmt::format("another rank is not in {}", caller));
  const int rank = comm.to_world_rank(static_cast<int>(other - all.begin()));
  const auto [ours, theirs] = std::ranges::mismatch(all[0], *other);
  const std::string message =
      fmt::format("{} differs between ranks: rank {} has {}, but rank {} has {}", caller,
                  comm.to_world_rank(0), ours != all[0].end() ? *ours : "nothing more", rank,
                  theirs != other->end() ? *theirs : "nothing more");
  Access::group(comm).job().watchdog.fail({Failure::Kind::mismatch, rank, message});
}

// Neumaier's summation: `low` collects what each addition rounds away.
void WeightedMean::Sum::add(double term) {
  const double sum = high + term;
  if (std::isfinite(sum)) {
    low += std::abs(high) >= std::abs(term) ? (high - sum) + term : (term - sum) + high;
  }
  high = sum;
}

void WeightedMean::add(double value, double weight) {
  if (weight < 0 || !std::isfinite(weight)) {
    throw Error(
        fmt::format("WeightedMean: a weight must be finite and not negative, not {}", weight));
  }
  if (weight == 0) return;
  const double product = value * weight;
  values_.add(product);
  if (std::isfinite(product)) values_.low += std::fma(value, weight, -product);
  weights_.add(weight);
}

double WeightedMean::compute(const Communicator& comm, const CallOptions& options) const {
  const std::array mine{values_.high, values_.low, weights_.high, weights_.low};
  std::vector<double> all(mine.size() * comm.get_world_size());
  comm.all_gather(mine, all, options);
  Sum values;
  Sum weights;
  for (std::size_t i = 0; i < all.size(); ++i) (i % 4 < 2 ? values : weights).add(all[i]);
  if (weights.high == 0)
    throw Error("WeightedMean: no rank has added a value with a weight above 0");
  return (values.high + values.low) / (weights.high + weights.low);
}

void broadcast_parameters(const std::vector<Buffer>& buffers, int root, const Communicator& comm,
                          const CallOptions& options) {
  std::vector<std::string> items;
  for (const Buffer& buffer : buffers) {
    if (buffer.data() == nullptr && buffer.count() != 0) {
      throw Error(fmt::format("broadcast_parameters: buffer {} is a null pointer", items.size()));
    }
    items.push_back(fmt::format("buffer {} of {} {}{}", items.size(), buffer.count(),
                                name_of(buffer.type()),
                                buffer.device() == Device{} ? "" : " on a device"));
  }
  detail::broadcast_described(buffers, items, "broadcast_parameters", root, comm, options);
}

void detail::broadcast_described(const std::vector<Buffer>& buffers,
                                 const std::vector<std::string>& descriptions,
                                 std::string_view caller, int root, const Communicator& comm,
                                 const CallOptions& options) {
  require_agreement(comm, caller, descriptions, options);

  // Device buffers are not copied into packs. Where the backend takes batches, they share those.
  const Group& group = Access::group(comm);
  std::vector<Buffer> batched;
  const auto broadcast = [&](const Buffer& pack) {
    if (pack.device() == Device{} || !group.capabilities().takes_batches())
      return comm.broadcast(pack, root, options);
    batched.push_back(pack);
  };
  Scratch scratch;
  for_each_pack(buffers, group.pack_limits(), scratch,
                comm.get_rank() == root ? PackCopies::in : PackCopies::out, broadcast);
  broadcast_in_batches(batched, root, comm, options);
}

void check_replicas(const std::vector<ConstBuffer>& buffers, const Communicator& comm,
                    const CallOptions& options) {
  detail::check_named_replicas(buffers, {}, comm, options);
}

void detail::check_named_replicas(const std::vector<ConstBuffer>& buffers,
                                  const std::vector<std::string>& names, const Communicator& comm,
                                  const CallOptions& options) {
  std::vector<std::uint64_t> hashes;
  for (const ConstBuffer& buffer : buffers) {
    if (buffer.device() != Device{} || (buffer.data() == nullptr && buffer.count() != 0)) {
      throw Error(fmt::format("check_replicas: buffer {} is not in host memory", hashes.size()));
    }
    const std::uint64_t name = hashes.size() < names.size() ? stable_hash(names[hashes.size()]) : 0;
    hashes.push_back(hash_of(buffer.data(), buffer.size_bytes()) ^ name);
  }
  const std::uint64_t total = hash_of(hashes.data(), hashes.size() * sizeof(std::uint64_t));
  if (same_everywhere(comm, total, options)) return;

  const auto all = comm.all_gather_value(hashes, options);
  for (std::size_t index = 0;; ++index) {
    std::map<std::optional<std::uint64_t>, int> votes;
    std::vector<std::optional<std::uint64_t>> hash_on(all.size());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      if (index < all[rank].size()) hash_on[rank] = all[rank][index];
      ++votes[hash_on[rank]];
    }
    if (votes.size() == 1 && hash_on[0]) continue;

    const auto commonest = std::ranges::max_element(hash_on, {}, [&](auto h) { return votes[h]; });
    const auto usual = static_cast<int>(commonest - hash_on.begin());
    std::vector<int> others;
    for (int rank = 0; rank < comm.get_world_size(); ++rank) {
      if (hash_on[rank] != *commonest) others.push_back(comm.to_world_rank(rank));
    }

    // Where the ranks' lists differ, the two sides have different names here, or one has none.
    const auto name_on = comm.all_gather_value(index < names.size() ? names[index] : "", options);
    const std::string& ours = name_on[usual];
    const std::string& theirs = name_on[others.empty() ? usual : *comm.from_world_rank(others[0])];
    const int at_fault = others.empty() ? -1 : others.front();
    if (ours != theirs) {
      throw Error(fmt::format("the replicas have diverged: rank {} has {} where rank {} has {}",
                              at_fault, theirs.empty() ? "nothing" : theirs,
                              comm.to_world_rank(usual), ours.empty() ? "nothing" : ours),
                  at_fault);
    }
    throw Error(fmt::format("the replicas have diverged: {} on {} differs from that on rank {}; "
                            "look for an update that uses data of one rank alone",
                            ours.empty() ? fmt::format("buffer {}", index) : ours,
                            name_ranks(others), comm.to_world_rank(usual)),
                at_fault);
  }
}

}  // namespace cohort
