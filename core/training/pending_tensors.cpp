#include "training/pending_tensors.hpp"

#include <algorithm>
#include <bit>

namespace cohort::detail {
namespace {

// A round adds this flag to its caller's. If all ranks set it, no reports are gathered.
constexpr std::uint64_t nothing_to_report = std::uint64_t{1} << 63U;
constexpr std::uint64_t all_bits = ~std::uint64_t{0};

std::uint64_t bit_in_word(std::size_t index) { return std::uint64_t{1} << (index % 64); }

std::vector<std::uint32_t> indices_of_bits(const std::vector<std::uint64_t>& words) {
  std::vector<std::uint32_t> indices;
  std::uint32_t first = 0;
  for (std::uint64_t bits : words) {
    for (; bits != 0; bits &= bits - 1) indices.push_back(first + std::countr_zero(bits));
    first += 64;
  }
  return indices;
}

}  // namespace

void PendingTensors::add(Item& item) {
  if (spare_nodes_.empty()) spare_nodes_.emplace_back();
  spare_nodes_.front() = &item;
  item.list_ = &spare_nodes_;
  item.in_list_ = spare_nodes_.begin();
  move_to(unreported_, item);
  if (most_urgent_added_ == nullptr || item.deadline < most_urgent_added_->deadline) {
    most_urgent_added_ = &item;
  }
  find_slot(item);
  has_new_names_ = has_new_names_ || !item.slot_;
}

// It leaves `by_slot_` alone, for `at`.
void PendingTensors::remove_items_of(const Batches& batches) {
  for (const auto& batch : batches) {
    for (const std::uint32_t slot : batch) {
      Item& item = at(slot);
      move_to(spare_nodes_, item);
      if (item.in_deadlines_) deadlines_.erase(*item.in_deadlines_);
      slot_bits_[slot / 64] &= ~bit_in_word(slot);
    }
  }
}

const PendingTensors::Item* PendingTensors::most_urgent() const {
  const Item* added = most_urgent_added_;
  if (deadlines_.empty() || (added != nullptr && added->deadline < deadlines_.begin()->first))
    return added;
  return deadlines_.begin()->second;
}

// The items that were added since the last round are at the end of `unreported_`.
void PendingTensors::index_deadlines() {
  const auto is_indexed = [](const Item* item) { return item->in_deadlines_.has_value(); };
  const auto added = std::find_if(unreported_.rbegin(), unreported_.rend(), is_indexed).base();
  std::for_each(added, unreported_.end(), [this](Item* item) {
    item->in_deadlines_ = deadlines_.emplace_hint(deadlines_.end(), item->deadline, item);
  });
  most_urgent_added_ = nullptr;
}

void PendingTensors::find_slot(Item& item) {
  item.slot_ = negotiator_.find(item);
  if (!item.slot_) return;
  const std::uint32_t slot = *item.slot_;
  const std::uint32_t word = slot / 64;
  by_slot_[slot] = &item;
  slot_bits_[word] |= bit_in_word(slot);
  unchanged_words_[word / 64] &= ~bit_in_word(word);
}

void PendingTensors::move_to(std::list<Item*>& list, Item& item) {
  list.splice(list.end(), *item.list_, item.in_list_);
  item.list_ = &list;
}

PendingTensors::Round PendingTensors::negotiate(const Peers& peers, RankState state,
                                                std::uint64_t flags, Deadline now) {
  // A rank that has joined is ready for every slot.
  const bool joined = state == RankState::joined;
  if (slot_bits_.size() > most_words_) {
    message_ = unchanged_words_;
  } else if (joined) {
    message_.assign(slot_bits_.size(), all_bits);
  } else {
    message_ = slot_bits_;
  }
  message_.push_back(must_report(state, now) ? flags : flags | nothing_to_report);
  peers.bit_and(message_);
  const std::uint64_t common_flags = message_.back();
  message_.pop_back();

  const bool has_reports = (common_flags & nothing_to_report) == 0;
  Round round{has_reports ? exchange_reports(peers, state)
                          : Resolution{negotiator_.agree(common_slots(peers, joined))},
              common_flags & ~nothing_to_report};
  if (!joined) remove_items_of(round.batches);
  index_deadlines();
  if (has_reports) find_overdue(now, round);
  unchanged_words_.assign(unchanged_words_.size(), all_bits);
  return round;
}

bool PendingTensors::must_report(RankState state, Deadline now) const {
  const auto has_stalled = [&](const std::list<Item*>& list) {
    return !list.empty() && now - list.front()->submitted >= stall_warning_;
  };
  const Item* urgent = most_urgent();
  // Only a report shows that a name needs a rank that is leaving.
  return has_new_names_ || state != reported_state_ ||
         (negotiator_.has_leaving_rank() && !unreported_.empty()) || has_stalled(unreported_) ||
         has_stalled(reported_) || (urgent != nullptr && now >= urgent->deadline);
}

// `message_` holds the AND of all ranks' `slot_bits_` or, if those are many, `unchanged_words_`.
std::vector<std::uint32_t> PendingTensors::common_slots(const Peers& peers, bool joined) {
  if (slot_bits_.size() <= most_words_) return indices_of_bits(message_);
  // A slot can have become ready only in a word to which some rank has just added.
  for (std::uint64_t& bits : message_) bits = ~bits;
  const std::vector<std::uint32_t> words = indices_of_bits(message_);
  if (words.empty()) return {};
  message_.clear();
  for (const std::uint32_t word : words) message_.push_back(joined ? all_bits : slot_bits_[word]);
  peers.bit_and(message_);
  std::vector<std::uint32_t> slots = indices_of_bits(message_);
  for (std::uint32_t& slot : slots) slot = (words[slot / 64] * 64) + (slot % 64);
  return slots;
}

Resolution PendingTensors::exchange_reports(const Peers& peers, RankState state) {
  index_deadlines();  // A renumbering finds the items through `deadlines_`.
  Report report{.state = state};
  for (const Item* item : unreported_) {
    if (item->slot_) {
      report.cached.push_back(*item->slot_);
    } else {
      report.uncached.push_back({item->name, item->signature});
    }
  }
  Resolution resolution = negotiator_.resolve(peers.gather(report));
  has_new_names_ = false;
  reported_state_ = resolution.last_to_join.empty() ? state : RankState::active;

  if (resolution.renumbered) {
    by_slot_.clear();
    slot_bits_.clear();
  }
  by_slot_.resize(negotiator_.slot_count());
  slot_bits_.resize((by_slot_.size() + 63) / 64);
  unchanged_words_.resize((slot_bits_.size() + 63) / 64);
  if (resolution.renumbered) {
    for (const auto& [deadline, item] : deadlines_) find_slot(*item);
  }
  while (!unreported_.empty()) {
    Item& item = *unreported_.front();
    if (!item.slot_) find_slot(item);
    move_to(reported_, item);
  }
  return resolution;
}

void PendingTensors::find_overdue(Deadline now, Round& round) {
  while (!reported_.empty() && now - reported_.front()->submitted >= stall_warning_) {
    round.stalled.push_back(reported_.front());
    move_to(stalled_, *reported_.front());
  }
  const Item* urgent = most_urgent();
  if (urgent != nullptr && now >= urgent->deadline) round.expired = urgent;
}

}  // namespace cohort::detail
