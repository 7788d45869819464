// Tells a process's supervisor, and its user, how the membership of its elastic job changes.
#pragma once

#include <optional>

#include "control/supervisor_link.hpp"
#include "membership/member.hpp"

namespace cohort::detail {

class GenerationNews {
 public:
  /// It borrows `settings`.
  explicit GenerationNews(const Settings& settings) : settings_(settings) {}

  /// What to report for as long as the process is a member. The next `tell` does so.
  void set_standing(LinkElastic::Standing standing) { standing_of_member_ = standing; }

  /// Passes on what has changed since the last call.
  void tell(const membership::Member& member);

 private:
  [[nodiscard]] LinkElastic::Standing standing_of(const membership::Member& member) const;

  const Settings& settings_;
  SupervisorLink link_ = SupervisorLink::find();
  LinkElastic::Standing standing_of_member_ = LinkElastic::Standing::member;
  std::optional<LinkElastic::Standing> told_standing_;
  std::optional<std::uint64_t> told_number_;
};

/// Why a generation has too few ranks, for an error that names min_ranks.
std::string explain_shortage(const membership::Generation& generation);

}  // namespace cohort::detail
