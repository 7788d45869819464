#include "scope/generation_news.hpp"

#include <fmt/format.h>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

using membership::Generation;

std::string count_ranks(std::size_t count) {
  return fmt::format("{} rank{}", count, count == 1 ? "" : "s");
}

std::string describe_regrouping(const Generation& generation) {
  std::vector<std::string> changes;
  if (!generation.lost_ranks.empty())
    changes.push_back("lost " + name_ranks(generation.lost_ranks));
  if (!generation.leavers.empty())
    changes.push_back(count_ranks(generation.leavers.size()) + " left");
  if (generation.newcomers != 0) changes.push_back(count_ranks(generation.newcomers) + " joined");
  std::string text =
      fmt::format("generation {} has {} ({})", generation.number, count_ranks(generation.size()),
                  changes.empty() ? "no change" : join(changes, "; "));
  if (generation.shortage == Generation::Shortage::awaits_replacements)
    text +=
        fmt::format(", and waits for replacements, since min_ranks is {}", generation.min_ranks);
  if (generation.reason.occasion == membership::Reason::Occasion::failure)
    text += ": " + generation.reason.cause.message;
  return text;
}

}  // namespace

LinkElastic::Standing GenerationNews::standing_of(const membership::Member& member) const {
  using Standing = LinkElastic::Standing;
  if (const auto& ending = member.ending()) {
    if (ending->kind == membership::Ending::Kind::dropped) return Standing::dropped;
    if (ending->kind == membership::Ending::Kind::left) return Standing::left;
  }
  if (member.generation()) return standing_of_member_;
  return member.is_newcomer() ? Standing::newcomer : Standing::starting;
}

void GenerationNews::tell(const membership::Member& member) {
  const Generation* generation = member.generation().get();
  const bool is_new = generation != nullptr && generation->number != told_number_;
  const LinkElastic::Standing standing = standing_of(member);
  if (!is_new && standing == told_standing_) return;
  told_standing_ = standing;

  LinkElastic report{standing, settings_.replace_ranks};
  if (generation != nullptr) {
    told_number_ = report.generation = generation->number;
    report.rank = generation->rank_of(member.config().self.id);
    report.contacts = member.directions().contacts;
    report.size = generation->size();
    // The error says all that there is to say of a generation whose only news is its shortage.
    const bool is_news =
        generation->shortage != Generation::Shortage::final || !generation->lost_ranks.empty();
    if (is_new && is_news && report.rank == 0 && generation->number != 0)
      settings_.log.warning(describe_regrouping(*generation));
  }
  link_.send_standing(report);
}

std::string explain_shortage(const Generation& generation) {
  const std::string limit = fmt::format("min_ranks is {}", generation.min_ranks);
  if (generation.size() >= generation.min_ranks)
    return "the job cannot go on without the ranks that SIGTERM has asked to leave, since " + limit;
  const bool has_waited = generation.reason.occasion == membership::Reason::Occasion::impatience;
  return fmt::format("the job has only {} left{}, but {}; {}", count_ranks(generation.size()),
                     has_waited ? " and no replacement has come" : "", limit,
                     generation.reason.cause.message);
}

}  // namespace cohort::detail
