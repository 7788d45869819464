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

std::string name_group(const Wait& wait) {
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
  if (rank.silent) return "is not responding (stopped or cut off)" + name_last_call(rank);
  if (rank.left) return "has left its scope";
  if (rank.waits.empty()) return "is busy outside cohort" + name_last_call(rank);
  std::vector<std::string> waits;
  waits.reserve(rank.waits.size());
  for (const Wait& wait : rank.waits) waits.push_back(name_wait(wait));
  return "is waiting in " + join(waits, " and in ");
}

std::string describe_states(const RankViews& ranks, const std::vector<int>& which) {
  Tally states;
  for (const int rank : which) {
    const RankView& view = ranks[rank];
    states.add(describe_state(view) + (view.arrived ? " [host " + view.host + "]" : ""), rank);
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
      text += fmt::format("\n    {} at {}", name_call(call), call.where);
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

bool holds_up(const RankView& rank, const Wait& wait) {
  if (!rank.arrived || rank.silent) return true;
  const auto is_start = [](const Wait& other) { return other.kind == Wait::Kind::start; };
  switch (wait.kind) {
    case Wait::Kind::collective: {
      const auto& history = history_of(rank, wait.group);
      return history.empty() || history.back().number < wait.call.number ||
             std::any_of(rank.waits.begin(), rank.waits.end(), is_start);
    }
    case Wait::Kind::send:
    case Wait::Kind::recv:
      return true;
    default:
      return false;
  }
}

// A rank that is itself waiting is seldom the cause, so a silent or busy one comes first.
int choose_culprit(const RankViews& ranks, const std::vector<int>& awaited) {
  const auto guilt = [&](int rank) {
    return ranks[rank].silent ? 2 : ranks[rank].waits.empty() ? 1 : 0;
  };
  const auto worst = std::max_element(awaited.begin(), awaited.end(),
                                      [&](int a, int b) { return guilt(a) < guilt(b); });
  return worst != awaited.end() ? *worst : -1;
}

}  // namespace

std::string name_wait(const Wait& wait) {
  if (wait.kind == Wait::Kind::start) return "start-up";
  if (wait.kind == Wait::Kind::leave) return "the end of the scope";
  std::string text = wait.call.name;
  if (wait.call.number != 0) text += fmt::format(" #{}", wait.call.number);
  if (wait.kind != Wait::Kind::collective) {
    text += fmt::format(" {} rank {}", wait.kind == Wait::Kind::send ? "to" : "from", wait.peer);
  }
  return text + " at " + wait.call.where + name_group(wait);
}

std::string name_last_call(const RankView& rank) {
  const auto& history = history_of(rank, world_id);
  if (history.empty()) return "";
  return fmt::format("; its last known call was {} at {}", name_call(history.back()),
                     history.back().where);
}

std::vector<int> members_of(const Wait& wait, int world_size) {
  if (!wait.members.empty()) return wait.members;
  std::vector<int> all(world_size);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Failure explain_wait(const RankViews& ranks, const Wait& wait, bool timed_out) {
  const int size = static_cast<int>(ranks.size());
  const std::vector<int> members = wait.peer >= 0 ? std::vector{wait.peer} : members_of(wait, size);
  std::vector<int> awaited;
  std::copy_if(members.begin(), members.end(), std::back_inserter(awaited),
               [&](int rank) { return holds_up(ranks[rank], wait); });

  std::string text =
      fmt::format("{} {} {}", name_wait(wait), timed_out ? "timed out after" : "is stalled after",
                  name_duration(Seconds(wait.seconds)));
  text += awaited.empty() ? ", though every rank has entered it"
                          : ", waiting for " + name_ranks(awaited);

  // Ranks outside this communicator can be what the awaited ones are waiting for.
  std::vector<int> shown = awaited;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks[rank].silent && std::find(awaited.begin(), awaited.end(), rank) == awaited.end()) {
      shown.push_back(rank);
    }
  }
  text += describe_states(ranks, shown);
  if (wait.kind == Wait::Kind::collective) text += describe_histories(ranks, members, wait.group);
  return {Failure::Kind::timeout, awaited.empty() ? -1 : choose_culprit(ranks, shown), text};
}

Failure explain_mismatch(const RankViews& ranks, const Wait& wait) {
  const std::vector<int> members = members_of(wait, static_cast<int>(ranks.size()));
  std::vector<std::pair<int, const PastCall*>> calls;
  bool same_name = true;
  for (const int rank : members) {
    if (const PastCall* call = find_call(ranks[rank], wait.group, wait.call.number)) {
      calls.emplace_back(rank, call);
      same_name = same_name && call->name == wait.call.name;
    }
  }
  const auto has_returned = [](const auto& entry) { return entry.second->name == results_call; };
  const auto early = std::find_if(calls.begin(), calls.end(), has_returned);
  const auto other = std::find_if_not(calls.begin(), calls.end(), has_returned);
  if (early != calls.end() && other != calls.end()) {
    const Wait stuck{.call = *other->second};
    return {Failure::Kind::left_early, early->first,
            fmt::format("rank {} left its function early, so {} can never finish", early->first,
                        name_wait(stuck))};
  }
  Tally parties;
  for (const auto& [rank, call] : calls) {
    if (same_name) {
      parties.add("passed " + call->arguments, rank);
    } else {
      const char* link = call->arguments.empty() ? "" : " with ";
      parties.add(fmt::format("called {}{}{}", call->name, link, call->arguments), rank);
    }
  }
  const std::string text =
      fmt::format("{} #{}{} differs between ranks: {}{}", same_name ? wait.call.name : "call",
                  wait.call.number, name_group(wait), join(parties.lines(" "), ", "),
                  describe_histories(ranks, members, wait.group));
  return {Failure::Kind::mismatch, parties.size() > 1 ? parties.odd_one_out() : -1, text};
}

Failure explain_unreachable(const std::vector<int>& lost, const std::string& host, Seconds time) {
  return {
      Failure::Kind::peer, lost.front(),
      fmt::format("{} {} been unreachable for {} [host {}]: the node or the network to it is "
                  "down; node_timeout sets how long to wait",
                  name_ranks(lost), lost.size() == 1 ? "has" : "have", name_duration(time), host)};
}

std::string describe_job(const RankViews& ranks) {
  const std::vector<int> all = members_of({}, static_cast<int>(ranks.size()));
  return fmt::format("a job of {} rank{}{}{}", all.size(), all.size() == 1 ? "" : "s",
                     describe_states(ranks, all),
                     describe_histories(ranks, all, std::string(world_id)));
}

}  // namespace cohort::detail
