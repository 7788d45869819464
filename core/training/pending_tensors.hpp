// One rank's pending named operations, and its part in each round of the Coordinator. A round finds
// the operations that all ranks have submitted; negotiator.hpp explains slots and reports. This
// class has no thread, and its caller provides the time and the collectives.
//
// A round costs in proportion to what has changed since the last one, however much is pending: the
// bits of the pending slots are kept between rounds, and each operation is reported at most once.
#pragma once

#include <functional>
#include <list>
#include <map>

#include "os/deadline.hpp"
#include "training/batch.hpp"
#include "training/negotiator.hpp"

namespace cohort::detail {

class PendingTensors {
 public:
  /// The collectives that a round is made of.
  struct Peers {
    std::function<void(std::vector<std::uint64_t>& words)> bit_and;
    std::function<std::vector<Report>(const Report& own)> gather;
  };

  /// A pending operation. It must not move from `add` until a round finds it ready.
  class Item : public Submission {
   public:
    Item(Submission submission, Deadline now, Clock::duration timeout)
        : Submission(std::move(submission)), submitted(now), deadline(now + timeout) {}

    /// For an item that a round has found stalled or expired.
    [[nodiscard]] std::uint32_t slot() const { return *slot_; }

    const Deadline submitted;
    const Deadline deadline;

   private:
    friend PendingTensors;

    std::optional<std::uint32_t> slot_;
    std::list<Item*>* list_ = nullptr;
    std::list<Item*>::iterator in_list_;
    std::optional<std::multimap<Deadline, Item*>::iterator> in_deadlines_;
  };

  /// The outcome of a round. The items of its batches are no longer pending.
  struct Round : Resolution {
    std::uint64_t flags = 0;             ///< The caller's flags that every rank has set.
    std::vector<const Item*> stalled{};  ///< Due for a stall warning. Each is listed once.
    const Item* expired = nullptr;       ///< It has passed its deadline.
  };

  /// With more than `most_words` words of slots, a round first finds out which of those words have
  /// new bits on any rank, and then sends only those.
  PendingTensors(Negotiator negotiator, Clock::duration stall_warning, std::size_t most_words = 512)
      : negotiator_(std::move(negotiator)),
        stall_warning_(stall_warning),
        most_words_(most_words) {}
  PendingTensors(const PendingTensors&) = delete;
  PendingTensors& operator=(const PendingTensors&) = delete;

  /// Takes items in the order of their submission. No two may have the same name.
  void add(Item& item);

  /// Collective. `flags` holds up to 63 bits of the caller's. Throws what `Negotiator` throws.
  Round negotiate(const Peers& peers, RankState state, std::uint64_t flags, Deadline now);

  /// The item in a slot of the last round's batches. A rank that has joined has none.
  [[nodiscard]] Item& at(std::uint32_t slot) const { return *by_slot_[slot]; }

  /// The item with the earliest deadline, or null.
  [[nodiscard]] const Item* most_urgent() const;

  [[nodiscard]] const Negotiator& negotiator() const { return negotiator_; }

 private:
  [[nodiscard]] bool must_report(RankState state, Deadline now) const;
  [[nodiscard]] std::vector<std::uint32_t> common_slots(const Peers& peers, bool joined);
  Resolution exchange_reports(const Peers& peers, RankState state);
  void find_overdue(Deadline now, Round& round);
  void remove_items_of(const Batches& batches);
  void index_deadlines();
  void find_slot(Item& item);
  void move_to(std::list<Item*>& list, Item& item);

  Negotiator negotiator_;
  Clock::duration stall_warning_;
  std::size_t most_words_;
  RankState reported_state_ = RankState::active;
  bool has_new_names_ = false;  // Some item has no slot yet.

  // Each item is in one of these lists, which are in the order of submission.
  std::list<Item*> unreported_;
  std::list<Item*> reported_;
  std::list<Item*> stalled_;
  std::list<Item*> spare_nodes_;  // Reusing these saves an allocation for each item.

  // Most items are ready in their first round, and so never need an entry here.
  std::multimap<Deadline, Item*> deadlines_;
  const Item* most_urgent_added_ = nullptr;  // Of the items that are not in `deadlines_` yet.

  std::vector<Item*> by_slot_;
  std::vector<std::uint64_t> slot_bits_;  // A bit for each slot that has an item.
  // A bit for each word of `slot_bits_` that has got no new item since the last round.
  std::vector<std::uint64_t> unchanged_words_;
  std::vector<std::uint64_t> message_;  // What a round passes to `bit_and`.
};

}  // namespace cohort::detail
