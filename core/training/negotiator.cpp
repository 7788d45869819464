#include "training/negotiator.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "util/text.hpp"

namespace cohort::detail {
namespace {

std::string describe(const Form& form) {
  std::string text = fmt::format("{} of ", name_of(form.operation));
  if (form.operation != Operation::all_gather_v) text += fmt::format("{} ", form.count);
  text += name_of(form.type);
  if (form.operation == Operation::all_reduce) text += fmt::format(" ({})", name_of(form.op));
  if (form.operation == Operation::broadcast) text += fmt::format(" (root {})", form.root);
  if (form.prescale != 1 || form.postscale != 1) {
    text += fmt::format(" scaled by {} and {}", form.prescale, form.postscale);
  }
  return text + (form.on_device ? " on a GPU" : "");
}

std::size_t bytes_of(const Form& form) { return form.count * size_of(form.type); }

// One name's requests: the ranks that passed each form. More than one form is a mismatch.
struct Claim {
  Form form;
  std::vector<int> ranks;
};

[[noreturn]] void throw_mismatch(const std::string& name, std::vector<Claim> claims,
                                 const std::vector<int>& world_ranks) {
  std::vector<std::string> parts;
  const Claim* rarest = nullptr;
  for (Claim& claim : claims) {
    for (int& rank : claim.ranks) rank = world_ranks[rank];
    parts.push_back(fmt::format("{} passed {}", name_ranks(claim.ranks), describe(claim.form)));
    if (rarest == nullptr || claim.ranks.size() <= rarest->ranks.size()) rarest = &claim;
  }
  throw MismatchError(
      fmt::format("tensor {} differs between ranks: {}", quote(name), join(parts, ", ")),
      rarest == nullptr ? -1 : rarest->ranks.front());
}

}  // namespace

Negotiator::Negotiator(std::vector<int> world_ranks, std::size_t fusion_bytes, std::size_t capacity)
    : world_ranks_(std::move(world_ranks)), fusion_bytes_(fusion_bytes), capacity_(capacity) {}

std::optional<std::uint32_t> Negotiator::find(const NamedCall& request) const {
  const auto found = slot_of_.find(request.name);
  if (found == slot_of_.end() || slots_[found->second].form != request.form) return std::nullopt;
  return found->second;
}

int Negotiator::active_count() const {
  return static_cast<int>(world_ranks_.size() - joined_.size());
}

Batches Negotiator::agree(std::span<const std::uint64_t> ready) const {
  std::vector<std::uint32_t> slots;
  for (std::uint32_t word = 0; word < ready.size(); ++word) {
    for (std::uint64_t bits = ready[word]; bits != 0; bits &= bits - 1) {
      slots.push_back((word * 64) + std::countr_zero(bits));
    }
  }
  return fuse(slots);
}

Resolution Negotiator::resolve(const std::vector<Report>& reports) {
  const auto size = static_cast<int>(reports.size());
  std::map<std::string, std::vector<Claim>> pending;
  joined_.clear();
  for (int rank = 0; rank < size; ++rank) {
    const auto add = [&](const NamedCall& request) {
      std::vector<Claim>& claims = pending[request.name];
      auto claim = std::ranges::find(claims, request.form, &Claim::form);
      if (claim == claims.end()) claim = claims.insert(claim, {request.form, {}});
      claim->ranks.push_back(rank);
    };
    for (const std::uint32_t slot : reports[rank].cached) add(slots_.at(slot));
    for (const NamedCall& request : reports[rank].fresh) add(request);
    if (reports[rank].joined_for) joined_.push_back(rank);
  }

  if (slots_.size() > capacity_) {
    slots_.clear();
    slot_of_.clear();
  }
  Resolution resolution;
  std::vector<std::uint32_t> ready;
  for (const auto& [name, claims] : pending) {
    if (claims.size() > 1) throw_mismatch(name, claims, world_ranks_);
    const std::vector<int>& present = claims.front().ranks;
    const std::uint32_t slot = remember({name, claims.front().form});
    if (static_cast<int>(present.size()) == active_count()) {
      ready.push_back(slot);
      continue;
    }
    Absence& absence = resolution.waiting[slot];
    absence.first_present = present.front();
    for (int rank = 0; rank < size; ++rank) {
      if (!reports[rank].joined_for && !std::ranges::binary_search(present, rank)) {
        absence.missing.push_back(world_ranks_[rank]);
      }
    }
  }
  std::ranges::sort(ready);
  resolution.batches = fuse(ready);

  if (active_count() == 0) {
    const auto last = std::ranges::min_element(reports, {}, &Report::joined_for);
    resolution.last_to_join = static_cast<int>(last - reports.begin());
    joined_.clear();
  }
  return resolution;
}

std::uint32_t Negotiator::remember(const NamedCall& request) {
  const auto [found, is_new] = slot_of_.try_emplace(request.name, slots_.size());
  if (is_new) slots_.emplace_back();
  slots_[found->second] = request;
  return found->second;
}

void Negotiator::require_runnable(const NamedCall& request) const {
  for (const int rank : joined_) {
    const Form& form = request.form;
    if (form.operation == Operation::all_gather ||
        (form.operation == Operation::broadcast && form.root == rank)) {
      throw MismatchError(
          fmt::format("the {} of tensor {} needs data from rank {}, which has joined",
                      name_of(form.operation), quote(request.name), world_ranks_[rank]),
          world_ranks_[rank]);
    }
  }
}

Batches Negotiator::fuse(const std::vector<std::uint32_t>& ready) const {
  struct Open {
    Form form;
    std::size_t batch;
    std::size_t bytes;
  };
  std::vector<Open> open;
  Batches batches;
  for (const std::uint32_t slot : ready) {
    require_runnable(slots_[slot]);
    Form form = slots_[slot].form;
    const std::size_t bytes = bytes_of(form);
    if (form.operation != Operation::all_reduce || bytes > largest_fused_bytes) {
      batches.push_back({slot});
      continue;
    }
    form.count = 0;
    auto same = std::ranges::find(open, form, &Open::form);
    if (same == open.end()) same = open.insert(same, {form, batches.size(), 0});
    if (same->bytes + bytes > fusion_bytes_) *same = {form, batches.size(), 0};
    if (same->batch == batches.size()) batches.emplace_back();
    batches[same->batch].push_back(slot);
    same->bytes += bytes;
  }
  return batches;
}

}  // namespace cohort::detail
