#include "membership/election.hpp"

#include <algorithm>
#include <utility>

namespace cohort::detail::membership {

Election::Election(const Config& config, const Generation& generation, Reason reason, Owner& owner,
                   Deadline now)
    : config_(config),
      generation_(generation),
      reason_(std::move(reason)),
      owner_(owner),
      rank_(generation.rank_of(config.self.id)),
      began_(now),
      quiet_since_(generation.size()),
      repeat_at_(now + config.period()),
      own_vote_(owner.own_wishes()) {}

void Election::receive(int rank, const Message& message, Deadline now) {
  if (quiet_since_[rank]) quiet_since_[rank] = now;
  if (std::holds_alternative<RollCall>(message)) {
    owner_.send_to_rank(rank, Present{});
  } else if (std::holds_alternative<Prepare>(message) || std::holds_alternative<Propose>(message)) {
    owner_.send_to_rank(rank, cast_vote(message, now));
  } else if (const auto* vote = std::get_if<Vote>(&message)) {
    take_vote(rank, *vote, now);
  }
}

Vote Election::cast_vote(const Message& request, Deadline now) {
  const auto* proposal = std::get_if<Propose>(&request);
  const Ballot ballot = proposal != nullptr ? proposal->ballot : std::get<Prepare>(request).ballot;
  highest_round_ = std::max(highest_round_, ballot.round);
  own_vote_.promised = std::max(own_vote_.promised, ballot);
  if (proposal != nullptr && ballot == own_vote_.promised) {
    own_vote_.accepted_in = ballot;
    own_vote_.accepted = proposal->next;
  }
  own_vote_.has_waited = now - began_ >= config_.silence;
  return own_vote_;
}

void Election::take_vote(int rank, const Vote& vote, Deadline now) {
  if (!attempt_) return;
  if (vote.promised > attempt_->ballot) {
    highest_round_ = std::max(highest_round_, vote.promised.round);
    attempt_.reset();
    // Two proposers that cannot reach each other must not overtake each other for ever.
    const int rival = vote.promised.rank;
    const bool is_gone = rival >= 0 && rival < generation_.size() && owner_.is_dead(rival);
    retry_at_ = is_gone ? now : now + config_.period();
  } else if ((attempt_->proposal ? vote.accepted_in : vote.promised) == attempt_->ballot) {
    attempt_->votes[rank] = vote;
  }
}

void Election::repeat_for(int rank, Deadline now) {
  ask(rank, attempt_ ? request_of(*attempt_) : RollCall{reason_}, now);
}

void Election::forgive_silence(Deadline now) {
  for (std::optional<Deadline>& since : quiet_since_) {
    if (since) since = now;
  }
}

void Election::ask(int rank, Message message, Deadline now) {
  if (rank == rank_ || owner_.is_dead(rank)) return;
  if (!quiet_since_[rank]) quiet_since_[rank] = now;
  owner_.send_to_rank(rank, std::move(message));
}

void Election::ask_all(const Message& message, Deadline now) {
  for (int rank = 0; rank < generation_.size(); ++rank) ask(rank, message, now);
}

Message Election::request_of(const Attempt& attempt) const {
  if (attempt.proposal) return Propose{attempt.ballot, *attempt.proposal};
  return Prepare{attempt.ballot, reason_};
}

bool Election::is_silent(int rank, Deadline now) const {
  return now - quiet_since_[rank].value_or(now) >= config_.silence;
}

int Election::proposer(Deadline now) const {
  int rank = 0;
  while (rank != rank_ && (owner_.is_dead(rank) || is_silent(rank, now))) ++rank;
  return rank;
}

std::optional<Election::Outcome> Election::advance(Deadline now) {
  if (const int leader = proposer(now); leader != rank_) {
    attempt_.reset();
    if (std::exchange(followed_, leader) != leader) ask(leader, RollCall{reason_}, now);
  } else if (!attempt_ && now >= retry_at_) {
    attempt_ = Attempt{.ballot = {++highest_round_, rank_}};
    ask_all(request_of(*attempt_), now);
  }
  // An election usually ends long before this. If it does not, each member finds out for itself who
  // is silent, so that a row of silent proposers costs no more time than one.
  if (now >= repeat_at_) {
    repeat_at_ = now + config_.period();
    ask_all(attempt_ ? request_of(*attempt_) : RollCall{reason_}, now);
  }

  while (attempt_) {
    take_vote(rank_, cast_vote(request_of(*attempt_), now), now);
    if (!attempt_) break;
    auto outcome = count_votes(*attempt_, now);
    if (!outcome || outcome->kind != Outcome::Kind::decided) return outcome;
    if (attempt_->proposal) return Outcome{.next = *attempt_->proposal};
    attempt_->proposal = choose_proposal(std::exchange(attempt_->votes, {}));
    ask_all(request_of(*attempt_), now);
  }
  return std::nullopt;
}

// Returns none while the phase must go on. It keeps only the votes of those that remain.
std::optional<Election::Outcome> Election::count_votes(Attempt& attempt, Deadline now) {
  Outcome outcome;
  std::map<int, Vote>& votes = attempt.votes;
  for (int rank = 0; rank < generation_.size(); ++rank) {
    const bool is_dead = owner_.is_dead(rank);
    if (is_dead || is_silent(rank, now)) {
      votes.erase(rank);
      if (!is_dead) outcome.silent.push_back(rank);
    } else if (!votes.contains(rank)) {
      return std::nullopt;
    }
  }
  outcome.voters = static_cast<int>(votes.size());
  const bool has_quorum = generation_.is_quorum(outcome.voters, votes.contains(0));
  if (outcome.silent.empty()) {
    if (!has_quorum && !owner_.holds_lease()) outcome.kind = Outcome::Kind::no_lease;
    return outcome;
  }
  if (!has_quorum) {
    outcome.kind = Outcome::Kind::no_quorum;
    return outcome;
  }
  // A silent rank may hold a lease, which has run out once a quorum has waited.
  const auto has_waited = [](const auto& entry) { return entry.second.has_waited; };
  const bool is_late_enough =
      generation_.is_quorum(static_cast<int>(std::ranges::count_if(votes, has_waited)),
                            votes.contains(0) && votes.at(0).has_waited);
  return is_late_enough ? std::optional(outcome) : std::nullopt;
}

// A proposal that a voter has accepted may have been decided already, so the latest one must stay.
Generation Election::choose_proposal(const std::map<int, Vote>& votes) const {
  const Vote& latest = std::ranges::max_element(votes, {}, [](const auto& entry) {
                         return entry.second.accepted_in;
                       })->second;
  return latest.accepted_in.round != 0 ? latest.accepted : owner_.draft(reason_, votes);
}

}  // namespace cohort::detail::membership
