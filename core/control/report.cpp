#include "control/report.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "control/tally.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

std::string name_call(const PastCall& call) {
  return fmt::format("{} #{}{}{}", call.name, call.number, call.arguments.empty() ? "" : " of ",
                     call.arguments);
}

std::string name_group(const CallWait& wait) {
  const std::string name = wait.group_name.empty() ? "" : ' ' + quote(wait.group_name);
  if (wait.members.empty()) return name.empty() ? "" : " in the group" + name;
  return fmt::format(" in the group{} of {}", name, name_ranks(wait.members));
}

const std::vector<PastCall>& history_of(const RankView& rank, std::string_view group) {
  static const std::vector<PastCall> none;
  const auto found = rank.histories.find(std::string(group));
  return found != rank.histories.end() ? found->second : none;
}

const PastCall* find_call(const RankView& rank, const std::string& group, std::uint64_t number) {
  for (const PastCall& call : history_of(rank, group)) {
    if (call.number == number) return &call;
  }
  return nullptr;
}

std::string describe_state(const RankView& rank) {
  if (!rank.arrived) return "has not joined";
  if (rank.unresponsive) return "is not responding (stopped or cut off)" + name_last_call(rank);
  if (rank.left) return "has left its scope";
  if (rank.waits.empty()) return "is busy outside cohort" + name_last_call(rank);
  std::vector<std::string> waits;
  waits.reserve(rank.waits.size());
  for (const CallWait& wait : rank.waits) waits.push_back(name_wait(wait));
  return "is waiting in " + join(waits, " and in ");
}

std::string describe_states(const RankViews& ranks, const std::vector<int>& which) {
  Tally states;
  for (const int rank : which) {
    const RankView& view = ranks[rank];
    states.add(describe_state(view) + (view.arrived ? " [host " + view.hostname + "]" : ""), rank);
  }
  return indented(states.lines(": "));
}

// The flight recorders side by side, and the first call on which they differ.
std::string describe_histories(const RankViews& ranks, const std::vector<int>& members,
                               const std::string& group) {
  Tally histories;
  std::map<std::uint64_t, std::set<std::string>> by_number;
  for (const int rank : members) {
    std::string text;
    for (const PastCall& call : history_of(ranks[rank], group)) {
      text += fmt::format("\n    {} at {}", name_call(call), call.call_site);
      by_number[call.number].insert(name_call(call));
    }
    if (!text.empty()) histories.add(text, rank);
  }
  std::vector<std::string> lines = histories.lines(":");
  for (std::string& line : lines) line.insert(0, "last calls of ");
  for (const auto& [number, calls] : by_number) {
    if (calls.size() == 1) continue;
    lines.push_back(fmt::format("the ranks diverged at call #{}", number));
    break;
  }
  return indented(lines);
}

// Whether this member of the communicator may be what the call is waiting for.
bool holds_up(const RankView& rank, const CallWait& wait) {
  if (!rank.arrived || rank.unresponsive) return true;
  if (wait.kind == CallKind::meeting)
    return std::ranges::count(rank.waits, wait.group, &CallWait::group) == 0;
  if (wait.kind != CallKind::collective)
    return wait.kind != CallKind::start && wait.kind != CallKind::leave;
  const auto& history = history_of(rank, wait.group);
  return history.empty() || history.back().number < wait.call.number ||
         std::ranges::count(rank.waits, CallKind::start, &CallWait::kind) != 0;
}

// A rank that is itself waiting is seldom the cause, so an unresponsive or busy one comes first.
int choose_culprit(const RankViews& ranks, const std::vector<int>& awaited) {
  const auto suspicion = [&](int rank) {
    return ranks[rank].unresponsive ? 2 : ranks[rank].waits.empty() ? 1 : 0;
  };
  const auto worst = std::ranges::max_element(awaited, {}, suspicion);
  return worst != awaited.end() ? *worst : -1;
}

}  // namespace

std::string name_wait(const CallWait& wait) {
  if (wait.kind == CallKind::start) return "start-up";
  if (wait.kind == CallKind::leave) return "the end of the scope";
  if (wait.kind == CallKind::meeting)
    return fmt::format("the making of the group {} at {}", wait.subject, wait.call.call_site);
  if (wait.kind == CallKind::recv_any) {
    return fmt::format("a recv from any source at {}{}{}", wait.call.call_site,
                       wait.subject.empty() ? "" : " for ", wait.subject);
  }
  std::string text = wait.call.name;
  if (wait.call.number != 0) text += fmt::format(" #{}", wait.call.number);
  if (wait.kind != CallKind::collective) {
    text += fmt::format(" {} rank {}", wait.kind == CallKind::send ? "to" : "from", wait.peer);
  }
  text += " at " + wait.call.call_site;
  if (!wait.subject.empty()) text += " for " + wait.subject;
  return text + name_group(wait);
}

std::string name_delay(const CallWait& wait, bool timed_out) {
  return fmt::format("{} {} {}", name_wait(wait),
                     timed_out ? "timed out after" : "is stalled after",
                     name_duration(Seconds(wait.seconds)));
}

std::string name_last_call(const RankView& rank) {
  const auto& history = history_of(rank, world_id);
  if (history.empty()) return "";
  return fmt::format("; its last known call was {} at {}", name_call(history.back()),
                     history.back().call_site);
}

std::vector<int> members_of(const CallWait& wait, int world_size) {
  if (!wait.members.empty()) return wait.members;
  std::vector<int> all(world_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Failure explain_wait(const RankViews& ranks, const CallWait& wait, bool timed_out) {
  const int size = static_cast<int>(ranks.size());
  const std::vector<int> members = wait.peer >= 0 ? std::vector{wait.peer} : members_of(wait, size);
  std::vector<int> awaited;
  std::copy_if(members.begin(), members.end(), std::back_inserter(awaited),
               [&](int rank) { return holds_up(ranks[rank], wait); });

  std::string text = name_delay(wait, timed_out);
  text += awaited.empty() ? ", though every rank has entered it"
                          : ", waiting for " + name_ranks(awaited);

  // Ranks outside this communicator can be what the awaited ones are waiting for.
  std::vector<int> shown = awaited;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks[rank].unresponsive && std::ranges::count(awaited, rank) == 0) {
      shown.push_back(rank);
    }
  }
  text += describe_states(ranks, shown);
  if (wait.kind == CallKind::collective) text += describe_histories(ranks, members, wait.group);
  if (timed_out) text += "\n  if the ranks are only slow, a longer timeout will let them finish";
  Failure failure = Failure::delay(awaited.empty() ? -1 : choose_culprit(ranks, shown), text);
  if (failure.rank >= 0 && (ranks[failure.rank].unresponsive || ranks[failure.rank].waits.empty()))
    failure.recovery = Failure::Recovery::drop_rank;
  return failure;
}

Failure explain_mismatch(const RankViews& ranks, const CallWait& wait) {
  const std::vector<int> members = members_of(wait, static_cast<int>(ranks.size()));
  std::vector<std::pair<int, const PastCall*>> calls;
  bool same_name = true;
  for (const int rank : members) {
    if (const PastCall* call = find_call(ranks[rank], wait.group, wait.call.number)) {
      calls.emplace_back(rank, call);
      same_name = same_name && call->name == wait.call.name;
    }
  }
  const auto has_returned = [](const auto& entry) { return entry.second->gathers_results; };
  const auto early = std::find_if(calls.begin(), calls.end(), has_returned);
  const auto other = std::find_if_not(calls.begin(), calls.end(), has_returned);
  if (early != calls.end() && other != calls.end()) {
    const CallWait stuck{.call = *other->second};
    return {Failure::Kind::left_early, early->first,
            fmt::format("rank {} left its function early, so {} can never finish", early->first,
                        name_wait(stuck))};
  }
  Tally variants;
  for (const auto& [rank, call] : calls) {
    if (same_name) {
      variants.add("passed " + call->arguments, rank);
    } else {
      const char* link = call->arguments.empty() ? "" : " with ";
      variants.add(fmt::format("called {}{}{}", call->name, link, call->arguments), rank);
    }
  }
  const std::string text =
      fmt::format("{} #{}{} differs between ranks: {}{}", same_name ? wait.call.name : "call",
                  wait.call.number, name_group(wait), join(variants.lines(" "), ", "),
                  describe_histories(ranks, members, wait.group));
  return {Failure::Kind::mismatch, variants.size() > 1 ? variants.odd_one_out() : -1, text};
}

Failure explain_unreachable(const std::vector<int>& lost, const std::string& hostnames,
                            Seconds time) {
  return Failure::loss(
      lost.front(),
      fmt::format("{} {} been unreachable for {} [host {}]: the node or the network to it is "
                  "down; node_timeout sets how long to wait",
                  name_ranks(lost), lost.size() == 1 ? "has" : "have", name_duration(time),
                  hostnames));
}

std::string describe_job(const RankViews& ranks) {
  const std::vector<int> all = members_of({}, static_cast<int>(ranks.size()));
  return fmt::format("a job of {} rank{}{}{}", all.size(), all.size() == 1 ? "" : "s",
                     describe_states(ranks, all),
                     describe_histories(ranks, all, std::string(world_id)));
}

}  // namespace cohort::detail
