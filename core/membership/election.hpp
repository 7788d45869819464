// One member's part in choosing the generation that follows its own. This is Paxos, in which the
// lowest rank that is neither dead nor silent proposes, with two rules of its own:
//
// - A proposer waits in each phase until every member has voted, is dead, or is silent.
// - If some are silent, it needs a quorum, of voters that have been regrouping for the whole time
// of
//   silence. If all others are dead it needs none, provided that it holds a lease, which shows that
//   they did not go on without it before they died.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "membership/config.hpp"

namespace cohort::detail::membership {

class Election {
 public:
  /// What the election needs from the member that holds it.
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void send_to_rank(int rank, Message message) = 0;
    [[nodiscard]] virtual bool is_dead(int rank) const = 0;
    [[nodiscard]] virtual bool holds_lease() const = 0;
    /// A vote with only `agreements` and `wants_to_leave` set.
    [[nodiscard]] virtual Vote own_wishes() const = 0;
    /// The generation to propose, from the votes of the members that remain, by rank.
    [[nodiscard]] virtual Generation draft(const Reason& reason,
                                           const std::map<int, Vote>& votes) const = 0;
  };

  struct Outcome {
    enum class Kind : std::uint8_t {
      decided,
      no_quorum,  ///< Too many ranks are silent.
      no_lease,   ///< The others are dead, but may have gone on without this member first.
    };

    Kind kind = Kind::decided;
    Generation next{};
    std::vector<int> silent{};
    int voters = 0;
  };

  /// It borrows `config`, `generation` and `owner`.
  Election(const Config& config, const Generation& generation, Reason reason, Owner& owner,
           Deadline now);

  [[nodiscard]] const Reason& reason() const { return reason_; }

  /// Takes any message from another member, and ignores those that are not for an election.
  void receive(int rank, const Message& message, Deadline now);

  /// Sends the rank what it may have missed, without waiting for the next repetition.
  void repeat_for(int rank, Deadline now);

  /// This process has not been running, so its peers' silence until now means nothing.
  void forgive_silence(Deadline now);

  /// Sends what is due. Only a proposer gets an outcome.
  std::optional<Outcome> advance(Deadline now);

 private:
  struct Attempt {
    Ballot ballot;
    std::optional<Generation> proposal{};  ///< Set in the second phase.
    std::map<int, Vote> votes{};           ///< Of the current phase.
  };

  void ask(int rank, Message message, Deadline now);
  void ask_all(const Message& message, Deadline now);
  void take_vote(int rank, const Vote& vote, Deadline now);
  [[nodiscard]] Vote cast_vote(const Message& request, Deadline now);
  [[nodiscard]] Message request_of(const Attempt& attempt) const;
  [[nodiscard]] bool is_silent(int rank, Deadline now) const;
  [[nodiscard]] int proposer(Deadline now) const;
  [[nodiscard]] std::optional<Outcome> count_votes(Attempt& attempt, Deadline now);
  [[nodiscard]] Generation choose_proposal(const std::map<int, Vote>& votes) const;

  const Config& config_;
  const Generation& generation_;
  const Reason reason_;
  Owner& owner_;
  const int rank_;
  const Deadline began_;

  /// By rank: when it was first asked, or last heard from after that. Unset if it was never asked.
  std::vector<std::optional<Deadline>> quiet_since_;
  Deadline repeat_at_;
  int followed_ = -1;  ///< The proposer that has been told of the regrouping.

  Vote own_vote_;
  std::optional<Attempt> attempt_;
  std::uint64_t highest_round_ = 0;
  Deadline retry_at_{};  ///< After an attempt that a rival has overtaken.
};

}  // namespace cohort::detail::membership
