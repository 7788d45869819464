#include "membership/member.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "membership/succession.hpp"
#include "os/text.hpp"

namespace cohort::detail::membership {
namespace {

constexpr std::size_t most_contacts = 64;

// The reason that a message gives for regrouping, or null.
const Reason* reason_in(const Message& message) {
  if (const auto* roll_call = std::get_if<RollCall>(&message)) return &roll_call->reason;
  if (const auto* prepare = std::get_if<Prepare>(&message)) return &prepare->reason;
  const auto* propose = std::get_if<Propose>(&message);
  return propose != nullptr ? &propose->next.reason : nullptr;
}

Failure dropped_because(int rank, const std::string& why) {
  return {Failure::Kind::peer, rank,
          fmt::format("rank {} has been dropped from its job: {}", rank, why)};
}

}  // namespace

Member::Member(Config config, Deadline now)
    : config_(std::move(config)),
      started_(now),
      now_(now),
      applicant_(
          config_, [this](const Endpoint& to, Message message) { send(to, 0, std::move(message)); },
          now) {}

// The passing of time.

void Member::advance(Deadline now) {
  if (now - std::exchange(now_, now) >= config_.silence / 2) {
    was_stopped_ = true;
    generation_began_ = now;
    applicant_.forgive_silence(now);
    if (election_) election_->forgive_silence(now);
  }
  if (!ending_) applications_.remove_stale(now);
  if (!ending_ && !generation_) advance_as_applicant();
  if (is_working() && rank_ == 0) advance_as_rank_0();
  while (!ending_ && election_) {
    const auto outcome = election_->advance(now);
    if (!outcome) break;
    conclude(*outcome);
  }
  if (is_working()) heartbeat_->advance(now);
  if (heartbeat_ && now < heartbeat_->lease()) was_stopped_ = false;
}

Deadline Member::next_advance() const {
  const Deadline usual = now_ + (config_.period() / 2);
  return generation_ ? usual : std::min(usual, applicant_.next_application());
}

void Member::advance_as_applicant() {
  applicant_.advance(now_);
  if (applicant_.has_lost_job(now_)) {
    return withdraw(Ending::Kind::failed,
                    {Failure::Kind::timeout, -1,
                     "this process was to join a running job, but none of its ranks answers; the "
                     "job has ended, or cannot be reached"});
  }
  // A job that runs already has made itself known by then, and the applicants would be its
  // newcomers.
  const bool has_listened = now_ - started_ >= 3 * config_.period();
  if (!is_founder() || (config_.listens_first && !has_listened)) return;
  if (const auto first = applications_.found()) return announce(*first);
  if (!has_listened) return;
  if (const auto conflict = applications_.find_conflict()) end_job({true, *conflict}, true);
}

void Member::advance_as_rank_0() {
  using enum Reason::Occasion;
  const Generation& current = *generation_;
  if (config_.is_door_fixed && now_ >= knock_at_) {
    knock_at_ = now_ + config_.period();
    send(config_.door, 0, directions());
  }
  if (current.shortage == Generation::Shortage::final) return;
  const bool has_newcomers =
      agreements_ == 0 && !applications_.admissible(current.members, state_).empty();
  if (current.shortage == Generation::Shortage::none) {
    if (has_newcomers || heartbeat_->has_leavers()) heartbeat_->ask_for_pause();
    return;
  }
  const auto patience = applications_.empty() ? config_.patience : config_.long_patience;
  if (has_newcomers || heartbeat_->has_leavers() || now_ - generation_began_ >= patience)
    regroup(current.number, {has_newcomers ? replacements : impatience, current.reason.cause});
}

void Member::conclude(const Election::Outcome& outcome) {
  using enum Election::Outcome::Kind;
  if (outcome.kind == decided) return announce(outcome.next);
  if (outcome.kind == no_lease) {
    return withdraw(Ending::Kind::dropped,
                    dropped_because(rank_,
                                    "it was stopped or cut off, and the other ranks may have gone "
                                    "on without it before they ended"));
  }
  std::string message = fmt::format(
      "{} {} not answer, and the {} of {} ranks that remain here are no majority, so they must "
      "not go on",
      name_ranks(outcome.silent), outcome.silent.size() == 1 ? "does" : "do", outcome.voters,
      generation_->size());
  if (outcome.voters < generation_->min_ranks)
    message += fmt::format(", nor could they, since min_ranks is {}", generation_->min_ranks);
  message += "\n  the regrouping began because " + election_->reason().cause.message;
  withdraw(Ending::Kind::failed, {Failure::Kind::peer, outcome.silent.front(), message});
}

void Member::announce(const Generation& next) {
  std::vector<Process> told = next.members;
  for (int rank = 0; generation_ && rank < generation_->size(); ++rank) {
    const Process& earlier = generation_->members[rank];
    if (!is_dead(rank) && next.rank_of(earlier.id) < 0) told.push_back(earlier);
  }
  for (const Process& process : told) {
    if (process.id != config_.self.id) send(process.address, process.id, Decided{next});
  }
  take_decision(next);
}

// Messages.

void Member::receive(const Envelope& envelope) {
  if (ending_ || envelope.from == config_.self.id) return;
  if (envelope.to != 0 && envelope.to != config_.self.id) return;
  const Message& message = envelope.message;
  if (const auto* application = std::get_if<Application>(&message)) {
    take_application(envelope, *application);
  } else if (const auto* found = std::get_if<Directions>(&message)) {
    if (!generation_) applicant_.follow(envelope, *found, now_);
  } else if (const auto* decided = std::get_if<Decided>(&message)) {
    take_decision(decided->generation);
  } else if (const auto* end = std::get_if<End>(&message)) {
    take_end(envelope, *end);
  } else if (!generation_) {
    // It has been admitted, but has missed the decision, with which its application is answered.
    reply(envelope, Application{config_.self, -1, 0, config_.terms});
  } else if (envelope.job == generation_->job) {
    take_from_member(envelope);
  }
}

void Member::take_application(const Envelope& envelope, const Application& application) {
  if (application.process.id != envelope.from) return;
  if (!generation_) {
    if (application.launch_rank == 0 && !is_founder()) applicant_.note_founder(envelope.reply_to);
    // A founder that needs no other rank takes them for newcomers, once it has begun.
    if (is_founder() && !config_.listens_first) applications_.add(application, now_);
    return reply(envelope, directions());
  }
  if (application.former_job == generation_->job) return;
  if (const int rank = generation_->rank_of(envelope.from); rank >= 0) {
    reply(envelope, Decided{*generation_});
    if (election_) election_->repeat_for(rank, now_);
    return;
  }
  // While the members regroup, the applicant may be in a generation that this one has yet to learn.
  if (!election_) {
    if (agreements_ != 0) return reply(envelope, End{});
    if (const auto objection = applications_.find_objection(application, state_))
      return reply(envelope, End{true, *objection});
  }
  if (application.terms == config_.terms) applications_.add(application, now_);
  reply(envelope, directions());
}

void Member::take_decision(const Generation& next) {
  if (generation_ && (next.job != generation_->job || next.number <= generation_->number)) return;
  const int rank = next.rank_of(config_.self.id);
  if (rank < 0 && !generation_) return;
  if (rank < 0 && std::ranges::count(next.leavers, config_.self.id) != 0) {
    // A member that has missed the decision would find one voter fewer, and perhaps no quorum.
    for (const Process& member : next.members) send(member.address, member.id, Decided{next});
    return withdraw(Ending::Kind::left,
                    {Failure::Kind::other, rank_,
                     fmt::format("rank {} has left its job, as SIGTERM asked it to", rank_)});
  }
  if (rank < 0) {
    return withdraw(Ending::Kind::dropped,
                    dropped_because(rank_, "it was stopped or cut off for too long"));
  }

  auto shared = std::make_shared<const Generation>(next);
  const Deadline lease = heartbeat_ ? heartbeat_->lease() : Deadline();
  election_.reset();
  heartbeat_ = std::make_unique<Heartbeat>(
      config_, *shared, lease, [this](int to, Message beat) { send_to_rank(to, std::move(beat)); });
  generation_ = std::move(shared);
  rank_ = rank;
  generation_began_ = now_;
  agreements_ = std::max(agreements_, generation_->agreements);
  applications_.remove_members_of(*generation_);
  if (wants_to_leave_) heartbeat_->ask_to_leave();
  for (int other = 0; other < generation_->size(); ++other) {
    if (is_dead(other)) regroup_for_death(other);
  }
}

void Member::take_end(const Envelope& envelope, const End& end) {
  if (!generation_) {
    if (envelope.job != 0 && envelope.job == config_.former_job) return;
    if (end.has_failed) return withdraw(Ending::Kind::failed, end.failure);
    return withdraw(Ending::Kind::left, {Failure::Kind::other, -1,
                                         "this process has come too late to join its job, whose "
                                         "first Elastic::run has ended"});
  }
  if (envelope.job != generation_->job) return;
  // An earlier generation may have refused this process as an applicant. And a rank that has been
  // dropped must not end the job.
  const bool is_later = envelope.generation > generation_->number;
  const bool is_current = envelope.generation == generation_->number || end.has_failed;
  if (!is_later && (!is_current || generation_->rank_of(envelope.from) < 0)) return;
  if (is_later && !end.has_failed) {
    return withdraw(Ending::Kind::dropped, dropped_because(rank_, "the job has ended without it"));
  }
  end_job(end, false);
}

void Member::take_from_member(const Envelope& envelope) {
  if (envelope.generation > generation_->number) return reply(envelope, Present{});
  const int rank = generation_->rank_of(envelope.from);
  if (envelope.generation < generation_->number) {
    reply(envelope, Decided{*generation_});
    // A member that was behind has answered the messages of this generation with nothing but this.
    if (rank < 0 || !std::holds_alternative<Present>(envelope.message)) return;
    return election_ ? election_->repeat_for(rank, now_) : heartbeat_->repeat_for(rank, now_);
  }
  if (rank < 0) return;
  if (const Reason* reason = reason_in(envelope.message)) regroup(generation_->number, *reason);
  if (ending_) return;
  if (election_) return election_->receive(rank, envelope.message, now_);
  heartbeat_->receive(rank, envelope.message, now_);
}

void Member::note_refusal(const Endpoint& address) {
  if (ending_) return;
  applications_.remove_at(address);
  if (!generation_) return applicant_.note_refusal(address);
  for (int rank = 0; rank < generation_->size(); ++rank) {
    if (rank == rank_ || generation_->members[rank].address != address) continue;
    dead_.insert(generation_->members[rank].id);
    regroup_for_death(rank);
  }
}

void Member::regroup_for_death(int rank) {
  const std::string message = fmt::format("rank {} died or lost its connection [host {}]", rank,
                                          generation_->members[rank].hostname);
  regroup(generation_->number, {.cause = Failure::loss(rank, message)});
}

// What this process's application does.

void Member::offer(const std::string& state) {
  state_ = state;
  applicant_.offer(state);
}

void Member::regroup(std::uint64_t number, const Reason& reason) {
  if (!is_working() || number != generation_->number) return;
  const Failure& cause = reason.cause;
  if (reason.occasion == Reason::Occasion::failure &&
      cause.recovery == Failure::Recovery::drop_rank && cause.rank == rank_) {
    return withdraw(Ending::Kind::dropped, dropped_because(rank_, cause.message));
  }
  election_ = std::make_unique<Election>(config_, *generation_, reason,
                                         static_cast<Election::Owner&>(*this), now_);
}

void Member::ask_to_leave() {
  wants_to_leave_ = true;
  if (generation_) return heartbeat_->ask_to_leave();
  withdraw(Ending::Kind::left,
           {Failure::Kind::other, -1, "this process got SIGTERM before it could join its job"});
}

bool Member::complete_agreement(std::uint64_t number, std::uint64_t agreements) {
  if (ending_) return ending_->kind == Ending::Kind::finished;
  if (was_stopped_ && generation_ && generation_->size() > 1) {
    regroup(number, {.cause = Failure::delay(rank_, fmt::format("rank {} was stopped", rank_))});
  }
  if (!is_working() || number != generation_->number) return false;
  agreements_ = agreements;
  return true;
}

void Member::end_job(const End& end, bool tells_all) {
  if (ending_) return;
  for (int rank = 0; generation_ && rank < generation_->size(); ++rank) {
    const bool is_told = tells_all || election_ || rank_ == 0 || rank == 0;
    if (is_told && rank != rank_ && !is_dead(rank)) send_to_rank(rank, end);
  }
  for (const Process& applicant : applications_.processes())
    send(applicant.address, applicant.id, end);
  withdraw(end.has_failed ? Ending::Kind::failed : Ending::Kind::finished, end.failure);
}

void Member::withdraw(Ending::Kind kind, const Failure& failure) {
  if (!ending_) ending_ = {kind, {failure.kind, failure.rank, failure.message}};
}

std::optional<std::uint64_t> Member::last_commit() const {
  return heartbeat_ ? heartbeat_->last_commit() : std::nullopt;
}

bool Member::may_hold_door() const {
  return config_.is_door_fixed && !ending_ &&
         (generation_ || applicant_.is_newcomer() || is_founder());
}

std::vector<int> Member::awaited_ranks() const {
  if (is_founder()) return applications_.missing_ranks();
  return applicant_.directions().contacts.empty() ? std::vector{0} : std::vector<int>();
}

// What its parts need.

bool Member::is_founder() const {
  return !generation_ && config_.launch_rank == 0 && !applicant_.is_newcomer();
}

Directions Member::directions() const {
  if (is_founder()) return {{config_.self.address}};
  if (!generation_) return applicant_.directions();
  Directions directions{.facts = facts_};
  const int stride = 1 + (generation_->size() / static_cast<int>(most_contacts));
  for (int rank = 0; rank < generation_->size(); rank += stride) {
    if (!is_dead(rank)) directions.contacts.push_back(generation_->members[rank].address);
  }
  return directions;
}

void Member::send(const Endpoint& address, ProcessId to, Message message) {
  outbox_.emplace_back(
      address,
      Envelope{config_.self.id, config_.self.address, to, generation_ ? generation_->job : 0,
               generation_ ? generation_->number : 0, std::move(message)});
}

void Member::reply(const Envelope& envelope, Message message) {
  send(envelope.reply_to, envelope.from, std::move(message));
}

void Member::send_to_rank(int rank, Message message) {
  const Process& member = generation_->members[rank];
  send(member.address, member.id, std::move(message));
}

bool Member::is_dead(int rank) const { return dead_.contains(generation_->members[rank].id); }

// No network lies between the processes of one node, so there only a stop can make one silent.
bool Member::holds_lease() const {
  const auto is_beside = [&](const Process& member) {
    return member.node == config_.self.node && member.address.host == config_.self.address.host;
  };
  const auto is_local = [&](const Process& member) {
    return member.address.is_private || is_beside(member);
  };
  return now_ < heartbeat_->lease() ||
         (!was_stopped_ && std::ranges::all_of(generation_->members, is_local));
}

Vote Member::own_wishes() const {
  return {.agreements = agreements_, .wants_to_leave = wants_to_leave_};
}

Generation Member::draft(const Reason& reason, const std::map<int, Vote>& votes) const {
  return draft_successor(*generation_, reason, votes, [&](const auto& members) {
    return applications_.admissible(members, state_);
  });
}

}  // namespace cohort::detail::membership
