#include "control/inquiries.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "control/report.hpp"
#include "os/text.hpp"

namespace cohort::detail {

std::optional<Poll> Inquiries::open(Open asked, Deadline now) {
  const CallWait& wait = asked.inquiry.wait;
  if (asked.inquiry.reason == Inquiry::Reason::mismatch) saw_mismatch_.insert(asked.rank);
  if (asked.inquiry.reason == Inquiry::Reason::stall &&
      !stalled_calls_.emplace(wait.group, wait.kind, wait.peer, wait.call.number).second) {
    return std::nullopt;
  }
  // One poll serves all the inquiries that arrive while it is under way. Those of ranks also share
  // one deadline, since they usually have one cause.
  const bool is_polling = !open_.empty();
  asked.due = is_polling && open_.back().rank >= 0 ? open_.back().due : now + poll_timeout;
  // Calls that differ are a cause of backends' errors, so they are judged ahead of those.
  const auto comes_later = [&](const Open& other) {
    return asked.inquiry.reason == Inquiry::Reason::mismatch &&
           other.inquiry.reason == Inquiry::Reason::transport;
  };
  const auto place = std::ranges::find_if(open_, comes_later);
  open_.insert(place, std::move(asked));
  if (is_polling) return std::nullopt;
  for (RankView& rank : ranks_) rank.unresponsive = rank.connection.has_value();
  awaited_answers_ = std::ranges::count(ranks_, true, &RankView::unresponsive);
  return Poll{++poll_};
}

std::optional<Poll> Inquiries::look_for_deadlock(Deadline now) {
  if (!open_.empty() || !deadlocks_.wants_poll(ranks_, now)) return std::nullopt;
  return open({.inquiry = {Inquiry::Reason::deadlock}}, now);
}

void Inquiries::note_answer(int rank, std::uint64_t poll) {
  if (poll == poll_) stop_awaiting(rank);
}

void Inquiries::stop_awaiting(int rank) {
  if (std::exchange(ranks_[rank].unresponsive, false)) --awaited_answers_;
}

std::optional<Inquiries::Open> Inquiries::take_ready(Deadline now) {
  if (open_.empty() || (now < open_.front().due && !is_answered(open_.front().inquiry)))
    return std::nullopt;
  Open ready = std::move(open_.front());
  open_.pop_front();
  return ready;
}

bool Inquiries::is_answered(const Inquiry& inquiry) const {
  // After a backend's error, the whole time is left for its real cause to show.
  if (inquiry.reason == Inquiry::Reason::transport) return false;
  if (inquiry.reason != Inquiry::Reason::mismatch) return awaited_answers_ == 0;
  const std::vector<int>& members = inquiry.wait.members;
  return saw_mismatch_.size() >= (members.empty() ? ranks_.size() : members.size());
}

Inquiries::Verdict Inquiries::judge(const Open& asked) {
  const Inquiry& inquiry = asked.inquiry;
  switch (inquiry.reason) {
    case Inquiry::Reason::deadlock: {
      const auto finding = deadlocks_.conclude(ranks_);
      if (!finding) return {};
      if (finding->is_certain) return {finding->failure};
      const auto first_staying = std::ranges::find(ranks_, false, &RankView::left) - ranks_.begin();
      return {.warning = {{static_cast<int>(first_staying), {finding->failure.message}}}};
    }
    case Inquiry::Reason::mismatch:
      return {explain_mismatch(ranks_, inquiry.wait)};
    case Inquiry::Reason::transport:
      return {Failure::in_backend(
          asked.rank, fmt::format("{} failed on rank {}: {}", name_wait(inquiry.wait), asked.rank,
                                  inquiry.text))};
    default:
      return judge_wait(asked.rank, inquiry.wait, inquiry.reason == Inquiry::Reason::timeout);
  }
}

Inquiries::Verdict Inquiries::judge_wait(int rank, const CallWait& wait, bool timed_out) const {
  const Failure found = explain_wait(ranks_, wait, timed_out);
  if (wait.kind != CallKind::leave || found.rank >= 0) {
    return timed_out ? Verdict{found} : Verdict{.warning = {{rank, {found.message}}}};
  }
  // The rank waits at the end of its scope for others that are only busy, which is no failure.
  Verdict verdict{.lets_rank_leave = timed_out};
  if (!timed_out || rank != server_rank_) return verdict;
  std::vector<int> staying;
  for (int other = 0; std::cmp_less(other, ranks_.size()); ++other) {
    if (!ranks_[other].left) staying.push_back(other);
  }
  if (staying.size() > 1) {
    verdict.warning.emplace(
        rank, Warning{fmt::format(
                  "rank {} has waited {} for {} to end their scope, and leaves. From now on errors "
                  "name no rank at fault, and a message that nobody receives goes unnoticed",
                  rank, name_duration(Seconds(wait.seconds)), name_ranks(staying))});
  }
  return verdict;
}

}  // namespace cohort::detail
