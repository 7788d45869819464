// The messages that rank 0 and each other member exchange until they regroup. They do two things.
//
// They renew each member's lease: a time before which no generation can be decided without it. A
// quorum must regroup for `Config::silence` to leave out a living member, so that much time is safe
// from a moment at which a quorum was still answering beats.
//
// They also find the commit at which all ranks stop, when some are to join or leave. Each member
// says how many commits it has made, and goes no further than the next until it is told the answer,
// which is one more than the highest. So a commit needs no message of its own.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "membership/config.hpp"

namespace cohort::detail::membership {

class Heartbeat {
 public:
  using Send = std::function<void(int rank, Message message)>;

  /// It borrows `config` and `generation`. `lease` is what is left from the generation before.
  Heartbeat(const Config& config, const Generation& generation, Deadline lease, Send send);

  /// Takes any message from another member, and ignores those that are not for it.
  void receive(int rank, const Message& message, Deadline now);
  /// Sends what is due.
  void advance(Deadline now);
  /// Sends the rank what it may have missed.
  void repeat_for(int rank, Deadline now);

  [[nodiscard]] Deadline lease() const { return lease_; }

  void ask_to_leave();
  /// On rank 0: whether any member has asked to.
  [[nodiscard]] bool has_leavers() const;

  /// On rank 0: begins to find the commit at which the ranks stop.
  void ask_for_pause();
  /// Whether this member must pause, and has yet to call `pause`.
  [[nodiscard]] bool owes_pause() const { return is_pause_wanted_ && !own().has_paused; }
  void pause(std::uint64_t commits);
  /// The number of the generation's last commit, once that is known.
  [[nodiscard]] std::optional<std::uint64_t> last_commit() const { return last_commit_; }

 private:
  void take_beat(const Beat& beat, Deadline now);
  void take_reply(int rank, const BeatReply& reply, Deadline now);
  void renew_own_lease(Deadline now);
  void choose_last_commit();
  [[nodiscard]] BeatReply& own() { return replies_[rank_]; }
  [[nodiscard]] const BeatReply& own() const { return replies_[rank_]; }

  const Config& config_;
  const Generation& generation_;
  const int rank_;
  Send send_;

  std::vector<BeatReply> replies_;  ///< The latest of each rank. Only rank 0 knows the others'.
  Deadline lease_;
  Deadline send_at_{};  ///< Rank 0 sends at intervals, and the others answer or tell news.
  bool has_had_quorum_ = false;
  bool is_pause_wanted_ = false;
  std::optional<std::uint64_t> last_commit_;
};

}  // namespace cohort::detail::membership
