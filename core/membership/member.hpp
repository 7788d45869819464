// All decisions of one process about the membership of its elastic job. It has no socket, thread or
// clock: events and the time come in as arguments, and messages go to an outbox.
//
// A process starts as an applicant. As a member of a generation it exchanges beats with rank 0,
// until something ends that generation and the members elect the next.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "membership/applicant.hpp"
#include "membership/applications.hpp"
#include "membership/election.hpp"
#include "membership/heartbeat.hpp"

namespace cohort::detail::membership {

/// Why a process no longer takes part. It does nothing more, so to its peers it is as good as dead.
struct Ending {
  enum class Kind : std::uint8_t {
    finished,  ///< A rank has closed its scope, so there are no more regroupings.
    failed,    ///< The job has failed, or this process's part of it.
    dropped,   ///< The job goes on without this process, or may have done so.
    left,      ///< It has asked to leave, or has come too late to join.
  };

  Kind kind = Kind::finished;
  Failure failure{};  ///< What to tell the application.
};

class Member final : Election::Owner {
 public:
  using Outbox = std::vector<std::pair<Endpoint, Envelope>>;

  Member(Config config, Deadline now);
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  // Events. Call `advance` before and after any number of them, and in any case by `next_advance`.

  void advance(Deadline now);
  void receive(const Envelope& envelope);
  /// The kernel of that address's host says that nothing listens there.
  void note_refusal(const Endpoint& address);

  /// Describes the state that this process tracks. Only then can it join a running job, or admit
  /// others.
  void offer(const std::string& state);
  void describe_job(JobFacts facts) { facts_ = std::move(facts); }
  /// Ends the generation of this number, unless it has ended.
  void regroup(std::uint64_t number, const Reason& reason);
  void ask_to_leave();
  /// See `Heartbeat`.
  [[nodiscard]] bool owes_pause() const { return is_working() && heartbeat_->owes_pause(); }
  void pause(std::uint64_t commits) { heartbeat_->pause(commits); }
  /// Notes that this rank has completed so many agreements, and returns true, unless the generation
  /// of this number has ended or may have. The next generation then knows of them.
  bool complete_agreement(std::uint64_t number, std::uint64_t agreements);
  /// Ends the job. With `tells_all` it does not rely on rank 0 to pass that on.
  void end_job(const End& end, bool tells_all);
  /// Ends only this process's part, as a death would.
  void withdraw(Ending::Kind kind, const Failure& failure);

  // Results.

  [[nodiscard]] Outbox take_outbox() { return std::exchange(outbox_, {}); }
  [[nodiscard]] Deadline next_advance() const;

  /// Null until this process is a member.
  [[nodiscard]] const std::shared_ptr<const Generation>& generation() const { return generation_; }
  /// Why the generation ends. Null unless its members are regrouping.
  [[nodiscard]] const Reason* regrouping() const {
    return election_ ? &election_->reason() : nullptr;
  }
  [[nodiscard]] const std::optional<Ending>& ending() const { return ending_; }
  /// For a member: whether the others cannot have gone on without it, unless it has withdrawn.
  [[nodiscard]] bool holds_lease() const override;
  [[nodiscard]] std::optional<std::uint64_t> last_commit() const;
  /// What an applicant has learnt, once it knows that the job runs.
  [[nodiscard]] const JobFacts& facts_of_running_job() const {
    return applicant_.directions().facts;
  }
  [[nodiscard]] bool is_newcomer() const { return applicant_.is_newcomer(); }
  /// Where another process should apply.
  [[nodiscard]] Directions directions() const;
  /// Whether this process should listen at the job's door if nobody does.
  [[nodiscard]] bool may_hold_door() const;
  /// For an applicant that is no newcomer: whom the start-up waits for.
  [[nodiscard]] std::vector<int> awaited_ranks() const;
  [[nodiscard]] const Config& config() const { return config_; }

 private:
  void send_to_rank(int rank, Message message) override;
  [[nodiscard]] bool is_dead(int rank) const override;
  [[nodiscard]] Vote own_wishes() const override;
  [[nodiscard]] Generation draft(const Reason& reason,
                                 const std::map<int, Vote>& votes) const override;

  [[nodiscard]] bool is_working() const { return generation_ && !election_ && !ending_; }
  [[nodiscard]] bool is_founder() const;
  void send(const Endpoint& address, ProcessId to, Message message);
  void reply(const Envelope& envelope, Message message);

  void take_application(const Envelope& envelope, const Application& application);
  void take_decision(const Generation& next);
  void take_end(const Envelope& envelope, const End& end);
  void take_from_member(const Envelope& envelope);

  void advance_as_applicant();
  void advance_as_rank_0();
  void conclude(const Election::Outcome& outcome);
  void announce(const Generation& next);
  void regroup_for_death(int rank);

  const Config config_;
  const Deadline started_;
  Deadline now_;
  Outbox outbox_;
  std::optional<Ending> ending_;

  Applicant applicant_;
  Applications applications_{config_};
  std::string state_;
  JobFacts facts_;
  Deadline knock_at_{};

  std::shared_ptr<const Generation> generation_;
  int rank_ = -1;
  Deadline generation_began_{};
  std::unique_ptr<Heartbeat> heartbeat_;  ///< Set with `generation_`.
  std::unique_ptr<Election> election_;
  std::set<ProcessId> dead_;
  /// Whether this process has been unable to answer for a while, since its lease was last valid.
  bool was_stopped_ = false;
  std::uint64_t agreements_ = 0;
  bool wants_to_leave_ = false;
};

}  // namespace cohort::detail::membership
