// Works out the generation that a proposer puts to the vote.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "membership/messages.hpp"

namespace cohort::detail::membership {

/// Returns the applicants that can be added to these members.
using ChooseNewcomers = std::function<std::vector<Process>(const std::vector<Process>& members)>;

/// `votes` are those of the members of `current` that are still there, by rank. They keep their
/// order, and a newcomer follows the last rank of its node.
Generation draft_successor(const Generation& current, const Reason& reason,
                           const std::map<int, Vote>& votes,
                           const ChooseNewcomers& choose_newcomers);

}  // namespace cohort::detail::membership
