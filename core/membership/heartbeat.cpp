#include "membership/heartbeat.hpp"

#include <algorithm>
#include <utility>

namespace cohort::detail::membership {
namespace {

constexpr Deadline never_heard{};
constexpr Deadline at_once{};

}  // namespace

Heartbeat::Heartbeat(const Config& config, const Generation& generation, Deadline lease, Send send)
    : config_(config),
      generation_(generation),
      rank_(generation.rank_of(config.self.id)),
      send_(std::move(send)),
      replies_(generation.size()),
      lease_(lease) {}

void Heartbeat::receive(int rank, const Message& message, Deadline now) {
  if (const auto* beat = std::get_if<Beat>(&message); beat != nullptr && rank == 0)
    take_beat(*beat, now);
  if (const auto* reply = std::get_if<BeatReply>(&message); reply != nullptr && rank_ == 0)
    take_reply(rank, *reply, now);
}

// Rank 0 sent the beat after it had the reply that it echoes, so its lease lasts at least that long
// from the time of that reply.
void Heartbeat::take_beat(const Beat& beat, Deadline now) {
  if (beat.echo > never_heard && beat.lease > Clock::duration::zero())
    lease_ = std::max(lease_, std::min(beat.echo, now) + std::min(beat.lease, config_.silence));
  own().echo = std::max(own().echo, beat.sent);
  is_pause_wanted_ = is_pause_wanted_ || beat.wants_pause;
  if (beat.last_commit != 0) last_commit_ = beat.last_commit;
  send_at_ = at_once;
}

void Heartbeat::take_reply(int rank, const BeatReply& reply, Deadline now) {
  BeatReply& known = replies_[rank];
  if (reply.sent < known.sent || reply.echo > now) return;
  const bool is_first = known.sent == never_heard;
  known = reply;
  // A new generation's members get their leases without waiting for the next beat.
  if (!has_had_quorum_) {
    renew_own_lease(now);
    if (has_had_quorum_) send_at_ = at_once;
  } else if (is_first) {
    repeat_for(rank, now);
  }
  if (reply.has_paused) choose_last_commit();
}

void Heartbeat::renew_own_lease(Deadline now) {
  own().echo = now;
  std::vector<Deadline> answered(replies_.size());
  std::ranges::transform(replies_, answered.begin(), &BeatReply::echo);
  // With rank 0 among them, half of the ranks are a quorum.
  const auto last_of_quorum = answered.begin() + ((generation_.size() - 1) / 2);
  std::ranges::nth_element(answered, last_of_quorum, std::greater());
  if (*last_of_quorum <= never_heard) return;
  has_had_quorum_ = true;
  lease_ = std::max(lease_, *last_of_quorum + config_.silence);
}

void Heartbeat::advance(Deadline now) {
  if (now < send_at_) return;
  // A member that gets no beats asks, since the job may have gone on without it.
  send_at_ = now + (rank_ == 0 ? config_.period() : config_.silence);
  if (rank_ != 0) return repeat_for(0, now);
  renew_own_lease(now);
  for (int rank = 1; rank < generation_.size(); ++rank) repeat_for(rank, now);
}

void Heartbeat::repeat_for(int rank, Deadline now) {
  if (rank_ == 0) {
    send_(rank,
          Beat{now, replies_[rank].sent, lease_ - now, is_pause_wanted_, last_commit_.value_or(0)});
  } else if (rank == 0) {
    own().sent = now;
    send_(rank, own());
  }
}

void Heartbeat::ask_to_leave() {
  if (!std::exchange(own().wants_to_leave, true)) send_at_ = at_once;
}

bool Heartbeat::has_leavers() const {
  return std::ranges::any_of(replies_, &BeatReply::wants_to_leave);
}

void Heartbeat::ask_for_pause() {
  if (!std::exchange(is_pause_wanted_, true)) send_at_ = at_once;
}

void Heartbeat::pause(std::uint64_t commits) {
  own().has_paused = true;
  own().commits = commits;
  if (rank_ == 0) {
    choose_last_commit();
  } else {
    send_at_ = at_once;
  }
}

void Heartbeat::choose_last_commit() {
  if (last_commit_ || !std::ranges::all_of(replies_, &BeatReply::has_paused)) return;
  last_commit_ = std::ranges::max(replies_, {}, &BeatReply::commits).commits + 1;
  send_at_ = at_once;
}

}  // namespace cohort::detail::membership
