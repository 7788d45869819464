#include "membership/succession.hpp"

#include <algorithm>
#include <string>

namespace cohort::detail::membership {
namespace {

// The members of a node all hold the least count of its spare workers that any of them has.
void lower_spare(std::vector<Process>& members, const std::string& node, int spare) {
  for (Process& member : members) {
    if (member.node == node) member.spare = std::min(member.spare, spare);
  }
}

void remove_lost(Generation& next, const Generation& current, const std::map<int, Vote>& votes) {
  std::vector<Process> all = current.members;
  for (int rank = 0; rank < current.size(); ++rank) {
    if (votes.contains(rank)) continue;
    next.lost_ranks.push_back(rank);
    if (all[rank].spare <= 0) continue;
    ++next.owed;
    lower_spare(all, all[rank].node, all[rank].spare - 1);
  }
  for (const auto& [rank, vote] : votes) next.members.push_back(all[rank]);
}

void add_newcomer(Generation& next, Process newcomer) {
  std::vector<Process>& members = next.members;
  const auto last_of_node =
      std::ranges::find(members.rbegin(), members.rend(), newcomer.node, &Process::node);
  auto place = members.end();
  if (last_of_node != members.rend()) {
    newcomer.spare = std::min(newcomer.spare, last_of_node->spare);
    place = last_of_node.base();
  }
  members.insert(place, newcomer);
  lower_spare(members, newcomer.node, newcomer.spare);
  if (newcomer.is_replacement) next.owed = std::max(next.owed - 1, 0);
  ++next.newcomers;
}

}  // namespace

Generation draft_successor(const Generation& current, const Reason& reason,
                           const std::map<int, Vote>& votes,
                           const ChooseNewcomers& choose_newcomers) {
  using enum Generation::Shortage;
  const int min_ranks = current.min_ranks;
  Generation next{.job = current.job,
                  .number = current.number + 1,
                  .min_ranks = min_ranks,
                  .agreements = current.agreements,
                  .owed = current.owed,
                  .reason = reason};
  std::vector<ProcessId> leavers;
  for (const auto& [rank, vote] : votes) {
    next.agreements = std::max(next.agreements, vote.agreements);
    // At any other time a rank may be the only one that has the latest state.
    if (vote.wants_to_leave && reason.occasion == Reason::Occasion::commit)
      leavers.push_back(current.members[rank].id);
  }
  remove_lost(next, current, votes);

  // A newcomer runs the program from its start, so it is of use only until the first agreement.
  const bool can_grow = next.agreements == 0 && current.shortage != final;
  Generation without_leavers = next;
  without_leavers.leavers = leavers;
  std::erase_if(without_leavers.members,
                [&](const Process& member) { return std::ranges::count(leavers, member.id) != 0; });
  const bool keeps_state = !without_leavers.members.empty();
  if (can_grow) {
    for (const Process& newcomer : choose_newcomers(without_leavers.members))
      add_newcomer(without_leavers, newcomer);
  }
  if (keeps_state && without_leavers.size() >= min_ranks && current.shortage != final)
    return without_leavers;

  const bool has_hope = can_grow && leavers.empty() &&
                        reason.occasion != Reason::Occasion::impatience &&
                        without_leavers.size() + without_leavers.owed >= min_ranks;
  // Without hope the leavers stay, so that they too can save the state.
  if (has_hope) next = without_leavers;
  next.shortage = has_hope ? awaits_replacements : final;
  return next;
}

}  // namespace cohort::detail::membership
