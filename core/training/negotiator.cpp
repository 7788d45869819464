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

std::string describe(const Form& form) {
  std::string text = fmt::format("{} of ", name_of(form.operation));
  if (form.operation != Operation::all_gather_v) text += fmt::format("{} ", form.count);
  text += name_of(form.type);
  if (traits_of(form.operation).reduces) text += fmt::format(" ({})", name_of(form.op));
  if (form.operation == Operation::broadcast) text += fmt::format(" (root {})", form.root);
  if (form.prescale != 1 || form.postscale != 1) {
    text += fmt::format(" scaled by {} and {}", form.prescale, form.postscale);
  }
  return text + (form.on_device ? " on a GPU" : "");
}

std::size_t bytes_of(const Form& form) { return form.count * size_of(form.type); }

// The ranks that passed the same arguments under one name. Two of these for a name are a mismatch.
struct Variant {
  Form form;
  std::vector<int> ranks;
};

void add_variant(std::vector<Variant>& variants, const Form& form, int rank) {
  auto variant = std::ranges::find(variants, form, &Variant::form);
  if (variant == variants.end()) variant = variants.insert(variant, {form, {}});
  variant->ranks.push_back(rank);
}

std::vector<int> ranks_that_are(Presence presence, const std::vector<Report>& reports) {
  std::vector<int> ranks;
  for (int rank = 0; std::cmp_less(rank, reports.size()); ++rank) {
    if (reports[rank].presence == presence) ranks.push_back(rank);
  }
  return ranks;
}

[[noreturn]] void throw_mismatch(const std::string& name, std::vector<Variant> variants,
                                 const std::vector<int>& world_ranks) {
  std::vector<std::string> parts;
  const Variant* rarest = nullptr;
  for (Variant& variant : variants) std::ranges::sort(variant.ranks);
  std::ranges::sort(variants, {}, &Variant::ranks);
  for (Variant& variant : variants) {
    for (int& rank : variant.ranks) rank = world_ranks[rank];
    parts.push_back(fmt::format("{} passed {}", name_ranks(variant.ranks), describe(variant.form)));
    if (rarest == nullptr || variant.ranks.size() <= rarest->ranks.size()) rarest = &variant;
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
  if (found == slot_of_.end() || at(found->second).form != request.form) return std::nullopt;
  return found->second;
}

int Negotiator::active_count() const {
  return static_cast<int>(world_ranks_.size() - joined_.size());
}

Absence Negotiator::absence(std::uint32_t slot) const {
  const std::vector<int>& present = slots_[slot].present;
  Absence absence{present.front(), {}};
  for (int rank = 0; std::cmp_less(rank, world_ranks_.size()); ++rank) {
    if (!std::ranges::binary_search(joined_, rank) && !std::ranges::binary_search(present, rank)) {
      absence.missing.push_back(world_ranks_[rank]);
    }
  }
  return absence;
}

Batches Negotiator::agree(const std::vector<std::uint32_t>& ready) {
  for (const std::uint32_t slot : ready) {
    if (is_waiting(slot)) --waiting_count_;
    slots_[slot].present.clear();
  }
  return fuse(ready);
}

Resolution Negotiator::resolve(const std::vector<Report>& reports) {
  Resolution resolution;
  std::vector<std::uint32_t> changed = note_requests(reports);
  const auto joined_before = std::exchange(joined_, ranks_that_are(Presence::joined, reports));
  const auto leaving_before = std::exchange(leaving_, ranks_that_are(Presence::leaving, reports));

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
    require_leaving_ranks(slots_[slot]);
    if (std::cmp_equal(slots_[slot].present.size(), active_count())) ready.push_back(slot);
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
std::vector<std::uint32_t> Negotiator::note_requests(const std::vector<Report>& reports) {
  std::vector<std::uint32_t> named;
  std::map<std::string_view, std::vector<Variant>> fresh;
  for (int rank = 0; std::cmp_less(rank, reports.size()); ++rank) {
    for (const std::uint32_t slot : reports[rank].cached) {
      named.push_back(slot);
      note_request(slot, rank);
    }
    for (const NamedCall& call : reports[rank].fresh)
      add_variant(fresh[call.name], call.form, rank);
  }
  for (auto& [name, variants] : fresh) {
    const auto [found, is_new] = slot_of_.try_emplace(std::string(name), slots_.size());
    if (is_new) slots_.push_back({{found->first, {}}});
    Slot& slot = slots_[found->second];
    // A rank reports a request as fresh only if it differs from the one in the cache.
    if (!slot.present.empty()) variants.push_back({slot.call.form, slot.present});
    if (variants.size() > 1) throw_mismatch(found->first, variants, world_ranks_);
    slot.call.form = variants.front().form;
    for (const int rank : variants.front().ranks) note_request(found->second, rank);
    named.push_back(found->second);
  }
  std::ranges::sort(named);
  named.erase(std::unique(named.begin(), named.end()), named.end());
  return named;
}

void Negotiator::note_request(std::uint32_t slot, int rank) {
  std::vector<int>& present = slots_.at(slot).present;
  if (present.empty()) ++waiting_count_;
  present.insert(std::ranges::upper_bound(present, rank), rank);
}

void Negotiator::forget_idle_names() {
  std::erase_if(slots_, [](const Slot& slot) { return slot.present.empty(); });
  slot_of_ = decltype(slot_of_)();
  for (const Slot& slot : slots_) slot_of_.emplace(slot.call.name, slot_of_.size());
}

void Negotiator::require_leaving_ranks(const Slot& slot) const {
  for (const int rank : leaving_) {
    if (std::ranges::binary_search(slot.present, rank)) continue;
    std::vector<int> waiting;
    waiting.reserve(slot.present.size());
    for (const int present : slot.present) waiting.push_back(world_ranks_[present]);
    throw RankLeftEarly(
        fmt::format("tensor {}, which {} submitted, can never finish: rank {} left its scope or "
                    "dropped its Coordinator without submitting it",
                    quote(slot.call.name), name_ranks(waiting), world_ranks_[rank]),
        world_ranks_[rank]);
  }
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
  Packer<Form> packer(fusion_bytes_, fusion_bytes_);
  Batches batches;
  for (const std::uint32_t slot : ready) {
    require_runnable(at(slot));
    Form form = at(slot).form;
    const std::size_t bytes = bytes_of(form);
    const bool is_packed = form.operation == Operation::all_reduce && is_worth_packing(bytes);
    form.count = 0;  // Tensors of any sizes can share a call.
    const std::size_t batch = is_packed ? packer.add(form, bytes) : packer.add_alone();
    if (batch == batches.size()) batches.emplace_back();
    batches[batch].push_back(slot);
  }
  return batches;
}

}  // namespace cohort::detail
