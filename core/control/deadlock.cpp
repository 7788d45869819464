#include "control/deadlock.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <tuple>
#include <utility>

#include "control/report.hpp"
#include "control/tally.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// Two polls prove a deadlock. Waiting this long as well lets a shorter timeout expire first, and
// keeps programs with several threads from being warned of every pause.
constexpr Seconds least_blocked_time = 2500ms;

// Polls become rarer while a long call lasts.
constexpr Clock::duration shortest_poll_period = 250ms;
constexpr Clock::duration longest_poll_period = 1500ms;

bool is_blocked_or_left(const RankView& rank) { return rank.left || rank.blocked.seconds > 0; }

// Who waits for whom, as of one poll.
class WaitGraph {
 public:
  struct Edge {
    const CallWait* wait;
    const std::vector<int>* awaited;
  };

  explicit WaitGraph(const RankViews& ranks) : ranks_(ranks), edges_(ranks.size()) {
    for (int rank = 0; rank < size(); ++rank) {
      for (const CallCount& count : ranks[rank].blocked.counts) {
        counts_[{rank, count.group, count.kind, count.peer}] = count.calls;
      }
    }
    for (int rank = 0; rank < size(); ++rank) {
      if (!ranks[rank].left) add_waits_of(rank);
    }
  }

  /// Whether some call has been entered by all of its ranks, and so is only slow.
  [[nodiscard]] bool can_move() const { return can_move_; }
  [[nodiscard]] const std::vector<Edge>& edges_of(int rank) const { return edges_[rank]; }

 private:
  using Key = std::tuple<int, std::string, CallKind, int>;

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  void add_waits_of(int rank) {
    const RankView& view = ranks_[rank];
    for (const CoordinatorWait& coordinator : view.blocked.coordinators) {
      add(rank, coordinator.wait, lists_.emplace_back(ranks_yet_to_submit(rank, coordinator)));
    }
    for (const CallWait& wait : view.waits) {
      const std::vector<int>& awaited = ranks_yet_to_enter(rank, wait);
      if (find_coordinator(view, wait.group) == nullptr) {
        add(rank, wait, awaited);
      } else if (awaited.empty() && wait.seconds > 0) {
        // A coordinator keeps making short rounds even in a deadlock. Only a round that all ranks
        // have entered and that lasts can be moving tensors.
        can_move_ = true;
      }
    }
    can_move_ = can_move_ || edges_[rank].empty();
  }

  void add(int rank, const CallWait& wait, const std::vector<int>& awaited) {
    can_move_ = can_move_ || awaited.empty();
    edges_[rank].push_back({&wait, &awaited});
  }

  // A rank with no count for the communicator has closed it. It must have made the call first, or
  // `Closings` would have failed the job.
  [[nodiscard]] bool has_entered(int rank, const CallWait& wait, CallKind kind, int peer) const {
    if (ranks_[rank].left || !counts_.contains({rank, wait.group, CallKind::collective, -1})) {
      return true;
    }
    const auto found = counts_.find({rank, wait.group, kind, peer});
    return found != counts_.end() && found->second >= wait.call.number;
  }

  // The ranks that have yet to make their part of a call.
  const std::vector<int>& ranks_yet_to_enter(int rank, const CallWait& wait) {
    if (wait.peer >= 0) {
      const auto other_end = wait.kind == CallKind::send ? CallKind::recv : CallKind::send;
      return lists_.emplace_back(has_entered(wait.peer, wait, other_end, rank) ? 0 : 1, wait.peer);
    }
    // A message from any of them would have been taken at once, whatever its tag.
    if (wait.kind == CallKind::recv_any) return wait.members;
    if (wait.kind == CallKind::meeting) return lists_.emplace_back(ranks_yet_to_meet(wait));
    if (wait.kind != CallKind::collective) return lists_.emplace_back();
    const auto [entry, is_new] = yet_to_enter_.try_emplace({wait.group, wait.call.number});
    if (!is_new) return entry->second;
    for (const int member : members_of(wait, size())) {
      if (!has_entered(member, wait, wait.kind, -1)) entry->second.push_back(member);
    }
    return entry->second;
  }

  [[nodiscard]] std::vector<int> ranks_yet_to_meet(const CallWait& wait) const {
    std::vector<int> absent = wait.members;
    std::erase_if(absent, [&](int rank) {
      return !ranks_[rank].left && (counts_.contains({rank, wait.group, CallKind::meeting, -1}) ||
                                    counts_.contains({rank, wait.group, CallKind::collective, -1}));
    });
    return absent;
  }

  static const CoordinatorWait* find_coordinator(const RankView& rank, const std::string& group) {
    for (const CoordinatorWait& coordinator : rank.blocked.coordinators) {
      if (coordinator.wait.group == group) return &coordinator;
    }
    return nullptr;
  }

  // The other members whose coordinators are not in `join` and have not submitted all of our
  // tensors. If ours is in `join`, all that are not.
  [[nodiscard]] std::vector<int> ranks_yet_to_submit(int rank, const CoordinatorWait& ours) const {
    std::vector<int> lacking;
    for (const int member : members_of(ours.wait, size())) {
      const CoordinatorWait* theirs = find_coordinator(ranks_[member], ours.wait.group);
      const bool is_there =
          theirs != nullptr && (theirs->name_hashes.empty() ||
                                (!ours.name_hashes.empty() &&
                                 std::ranges::includes(theirs->name_hashes, ours.name_hashes)));
      if (member != rank && !is_there) lacking.push_back(member);
    }
    return lacking;
  }

  const RankViews& ranks_;
  std::map<Key, std::uint64_t> counts_;
  std::map<std::pair<std::string, std::uint64_t>, std::vector<int>> yet_to_enter_;
  std::deque<std::vector<int>> lists_;  ///< Owns the other lists that edges point to.
  std::vector<std::vector<Edge>> edges_;
  bool can_move_ = false;
};

std::string describe_blocked(const RankView& rank, const std::vector<WaitGraph::Edge>& edges) {
  constexpr std::size_t most_shown = 4;
  if (rank.left) return "has left its scope";
  std::vector<std::string> waits;
  for (std::size_t i = 0; i < std::min(edges.size(), most_shown); ++i) {
    waits.push_back(
        fmt::format("for {} in {}", name_ranks(*edges[i].awaited), name_wait(*edges[i].wait)));
  }
  if (edges.size() > most_shown)
    waits.push_back(fmt::format("in {} more", edges.size() - most_shown));
  std::string text = "is waiting " + join(waits, ", and ");
  if (rank.blocked.unwinding) text += ", while an exception passes";
  if (const int others = rank.blocked.free_threads; others != 0) {
    text += fmt::format("; it has {} other thread{}", others, others == 1 ? "" : "s");
  }
  return text;
}

// The one rank that all others wait for, and for nothing else; or -1.
int find_odd_rank(const RankViews& ranks, const WaitGraph& graph) {
  std::map<int, int> sole_waiters;
  int waiting = 0;
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    const std::vector<WaitGraph::Edge>& edges = graph.edges_of(rank);
    if (edges.empty()) continue;
    ++waiting;
    const std::vector<int>& first = *edges.front().awaited;
    const auto is_same = [&](const WaitGraph::Edge& edge) { return *edge.awaited == first; };
    if (first.size() == 1 && std::all_of(edges.begin(), edges.end(), is_same)) {
      ++sole_waiters[first.front()];
    }
  }
  for (const auto& [rank, count] : sole_waiters) {
    if (count > 1 && count == waiting - 1) return rank;
  }
  return -1;
}

// These tell one deadlock from another, in whichever training step it occurs.
std::set<std::string> call_sites_of(const RankViews& ranks) {
  std::set<std::string> sites;
  for (const RankView& rank : ranks) {
    for (const CallWait& wait : rank.waits) sites.insert(wait.call.call_site);
    for (const CoordinatorWait& its : rank.blocked.coordinators)
      sites.insert(its.wait.call.call_site);
  }
  return sites;
}

}  // namespace

bool DeadlockDetector::wants_poll(const RankViews& ranks, Deadline now) {
  if (!std::ranges::all_of(ranks, is_blocked_or_left) ||
      std::ranges::all_of(ranks, &RankView::left)) {
    blocked_since_.reset();
    return false;
  }
  if (!blocked_since_) {
    blocked_since_ = next_poll_ = now;
    progress_.clear();
  }
  if (now < next_poll_) return false;
  next_poll_ =
      now + std::clamp((now - *blocked_since_) / 8, shortest_poll_period, longest_poll_period);
  return true;
}

std::optional<DeadlockDetector::Finding> DeadlockDetector::conclude(const RankViews& ranks) {
  std::vector<std::uint64_t> progress;
  std::vector<std::uint64_t> wakeups;
  std::vector<int> with_free_threads;
  int unwinding = -1;
  Seconds blocked_time = forever;
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    const RankView& view = ranks[rank];
    if (view.left) continue;
    if (view.unresponsive || !is_blocked_or_left(view)) {
      progress_.clear();
      return std::nullopt;
    }
    progress.push_back(view.blocked.progress);
    wakeups.push_back(view.blocked.wakeups);
    if (view.blocked.free_threads != 0) with_free_threads.push_back(rank);
    if (view.blocked.unwinding && unwinding < 0) unwinding = rank;
    blocked_time = std::min(blocked_time, Seconds(view.blocked.seconds));
  }
  // The ranks answer at different times. With nothing changed between two answers of each, all
  // were in these states at once.
  const bool threads_slept = std::exchange(wakeups_, wakeups) == wakeups;
  if (std::exchange(progress_, progress) != progress || progress.empty()) return std::nullopt;
  const bool is_certain = with_free_threads.empty();
  if (is_certain && !threads_slept) return std::nullopt;
  if (blocked_time < least_blocked_time && !(is_certain && unwinding >= 0)) return std::nullopt;
  const WaitGraph graph(ranks);
  if (graph.can_move()) return std::nullopt;

  Tally states;
  for (int rank = 0; std::cmp_less(rank, ranks.size()); ++rank) {
    states.add(fmt::format("{} [host {}]", describe_blocked(ranks[rank], graph.edges_of(rank)),
                           ranks[rank].hostname),
               rank);
  }
  const std::string details = indented(states.lines(": "));
  if (!is_certain) {
    if (!warned_.insert(call_sites_of(ranks)).second) return std::nullopt;
    return Finding{false,
                   {.message = fmt::format("possible deadlock: every rank is waiting for another, "
                                           "unless another thread of {} makes the missing call{}",
                                           name_ranks(with_free_threads), details)}};
  }
  // The exception has skipped the call that the others wait for.
  if (unwinding >= 0) {
    return Finding{
        true,
        {Failure::Kind::peer, unwinding,
         fmt::format("rank {} threw an exception while an async call of its own was pending{}",
                     unwinding, details)}};
  }
  return Finding{true,
                 {Failure::Kind::timeout, find_odd_rank(ranks, graph),
                  "deadlock: every rank is waiting for another, and none can go on" + details}};
}

}  // namespace cohort::detail
