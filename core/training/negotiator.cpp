#include "training/negotiator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <map>

#include "call/packing.hpp"
#include "call/traits.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

std::string describe(const TensorSignature& signature) {
  std::string text = fmt::format("{} of ", name_of(signature.operation));
  if (signature.operation != Operation::all_gather_v) text += fmt::format("{} ", signature.count);
  text += name_of(signature.type);
  if (traits_of(signature.operation).reduces) text += fmt::format(" ({})", name_of(signature.op));
  if (signature.operation == Operation::broadcast)
    text += fmt::format(" (root {})", signature.root);
  if (signature.prescale != 1 || signature.postscale != 1) {
    text += fmt::format(" scaled by {} and {}", signature.prescale, signature.postscale);
  }
  return text + (signature.on_device ? " on a device" : "");
}

// The ranks that passed each signature under one name. More than one entry is a mismatch.
using Variants = std::map<TensorSignature, std::vector<int>>;

std::vector<int> in_world(std::vector<int> ranks, const std::vector<int>& world_ranks) {
  for (int& rank : ranks) rank = world_ranks[rank];
  return ranks;
}

std::vector<int> ranks_that_are(RankState state, const std::vector<Report>& reports) {
  std::vector<int> ranks;
  for (int rank = 0; std::cmp_less(rank, reports.size()); ++rank) {
    if (reports[rank].state == state) ranks.push_back(rank);
  }
  return ranks;
}

// Lists the variants by their lowest rank, and blames the one that the fewest ranks passed.
[[noreturn]] void throw_mismatch(const std::string& name, const Variants& variants,
                                 const std::vector<int>& world_ranks) {
  std::map<std::vector<int>, TensorSignature> by_ranks;
  for (const auto& [signature, ranks] : variants) by_ranks[ranks] = signature;
  std::vector<std::string> parts;
  std::vector<int> rarest = by_ranks.begin()->first;
  for (const auto& [ranks, signature] : by_ranks) {
    parts.push_back(name_ranks(in_world(ranks, world_ranks)) + " passed " + describe(signature));
    if (ranks.size() <= rarest.size()) rarest = ranks;
  }
  throw MismatchError(
      fmt::format("tensor {} differs between ranks: {}", quote(name), join(parts, ", ")),
      world_ranks[rarest.front()]);
}

}  // namespace

std::optional<std::uint32_t> Negotiator::find(const NamedCall& call) const {
  const auto found = slot_of_.find(call.name);
  if (found == slot_of_.end() || at(found->second).signature != call.signature) return std::nullopt;
  return found->second;
}

int Negotiator::active_count() const {
  return static_cast<int>(world_ranks_.size() - joined_.size());
}

std::vector<int> Negotiator::missing_ranks(std::uint32_t slot) const {
  const std::vector<int>& submitters = slots_[slot].submitters;
  std::vector<int> missing;
  for (int rank = 0; std::cmp_less(rank, world_ranks_.size()); ++rank) {
    if (!std::ranges::binary_search(joined_, rank) &&
        !std::ranges::binary_search(submitters, rank)) {
      missing.push_back(world_ranks_[rank]);
    }
  }
  return missing;
}

Batches Negotiator::agree(const std::vector<std::uint32_t>& ready) {
  Packer<TensorSignature> packer(fusion_bytes_, fusion_bytes_);
  Batches batches;
  for (const std::uint32_t slot : ready) {
    if (is_waiting(slot)) --waiting_count_;
    slots_[slot].submitters.clear();
    refuse_if_it_needs_a_joined_rank(at(slot));

    // Tensors of any sizes can share a call, so the count is left out of their kind.
    TensorSignature kind = at(slot).signature;
    const std::size_t bytes = std::exchange(kind.count, 0) * size_of(kind.type);
    const bool is_fused = kind.operation == Operation::all_reduce && bytes <= largest_fused_bytes;
    const std::size_t batch = is_fused ? packer.add(kind, bytes) : packer.add_alone();
    if (batch == batches.size()) batches.emplace_back();
    batches[batch].push_back(slot);
  }
  return batches;
}

Resolution Negotiator::resolve(const std::vector<Report>& reports) {
  Resolution resolution;
  std::vector<std::uint32_t> changed = note_submissions(reports);
  const auto joined_before = std::exchange(joined_, ranks_that_are(RankState::joined, reports));
  const auto leaving_before = std::exchange(leaving_, ranks_that_are(RankState::leaving, reports));

  // Renumbering drops at least half of the names, so its cost for each name is constant.
  resolution.renumbered = slots_.size() - waiting_count_ > std::max(capacity_, waiting_count_);
  if (resolution.renumbered) forget_idle_names();
  if (waiting_count_ != 0 &&
      (resolution.renumbered || joined_ != joined_before || leaving_ != leaving_before)) {
    changed.clear();
    for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) {
      if (is_waiting(slot)) changed.push_back(slot);
    }
  }

  std::vector<std::uint32_t> ready;
  for (const std::uint32_t slot : changed) {
    refuse_if_it_needs_a_leaving_rank(slots_[slot]);
    if (std::cmp_equal(slots_[slot].submitters.size(), active_count())) ready.push_back(slot);
  }
  resolution.batches = agree(ready);

  if (active_count() == 0) {
    std::ranges::set_difference(joined_, joined_before,
                                std::back_inserter(resolution.last_to_join));
    joined_.clear();
  }
  return resolution;
}

// Returns the slots that the reports name, ascending and each once.
std::vector<std::uint32_t> Negotiator::note_submissions(const std::vector<Report>& reports) {
  std::vector<std::uint32_t> named;
  std::map<std::string_view, Variants> uncached;
  for (int rank = 0; std::cmp_less(rank, reports.size()); ++rank) {
    for (const std::uint32_t slot : reports[rank].cached) {
      named.push_back(slot);
      note_submission(slot, rank);
    }
    for (const NamedCall& call : reports[rank].uncached) {
      uncached[call.name][call.signature].push_back(rank);
    }
  }
  for (auto& [name, variants] : uncached) {
    const auto [found, is_new] = slot_of_.try_emplace(std::string(name), slots_.size());
    if (is_new) slots_.push_back({{found->first, {}}});
    Slot& slot = slots_[found->second];
    // A rank reports a call as uncached only if it differs from the one in the cache.
    if (!slot.submitters.empty()) variants.emplace(slot.call.signature, slot.submitters);
    if (variants.size() > 1) throw_mismatch(found->first, variants, world_ranks_);
    slot.call.signature = variants.begin()->first;
    for (const int rank : variants.begin()->second) note_submission(found->second, rank);
    named.push_back(found->second);
  }
  std::ranges::sort(named);
  named.erase(std::unique(named.begin(), named.end()), named.end());
  return named;
}

void Negotiator::note_submission(std::uint32_t slot, int rank) {
  std::vector<int>& submitters = slots_.at(slot).submitters;
  if (submitters.empty()) ++waiting_count_;
  submitters.insert(std::ranges::upper_bound(submitters, rank), rank);
}

void Negotiator::forget_idle_names() {
  std::erase_if(slots_, [](const Slot& slot) { return slot.submitters.empty(); });
  slot_of_ = decltype(slot_of_)();
  for (const Slot& slot : slots_) slot_of_.emplace(slot.call.name, slot_of_.size());
}

void Negotiator::refuse_if_it_needs_a_leaving_rank(const Slot& slot) const {
  for (const int rank : leaving_) {
    if (std::ranges::binary_search(slot.submitters, rank)) continue;
    throw RankLeftEarly(
        fmt::format("tensor {}, which {} submitted, can never finish: rank {} left its scope or "
                    "dropped its Coordinator without submitting it",
                    quote(slot.call.name), name_ranks(in_world(slot.submitters, world_ranks_)),
                    world_ranks_[rank]),
        world_ranks_[rank]);
  }
}

void Negotiator::refuse_if_it_needs_a_joined_rank(const NamedCall& call) const {
  for (const int rank : joined_) {
    const Operation operation = call.signature.operation;
    if (operation == Operation::all_gather ||
        (operation == Operation::broadcast && call.signature.root == rank)) {
      throw MismatchError(
          fmt::format("the {} of tensor {} needs data from rank {}, which has joined",
                      name_of(operation), quote(call.name), world_ranks_[rank]),
          world_ranks_[rank]);
    }
  }
}

}  // namespace cohort::detail
