// The inquiries that the server has open, the poll of all ranks that serves them, and the verdicts
// that it draws from the ranks' answers.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <tuple>

#include "control/deadlock.hpp"
#include "control/rank_view.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

class Inquiries {
 public:
  /// How long the ranks have to answer a poll.
  static constexpr std::chrono::milliseconds poll_timeout{500};

  struct Open {
    ConnectionId from = 0;
    int rank = -1;  ///< -1 if an observer or the server itself asks.
    Inquiry inquiry{};
    Deadline due{};
  };

  /// What the server is to do about an inquiry, if anything.
  struct Verdict {
    std::optional<Failure> failure{};
    std::optional<std::pair<int, Warning>> warning{};  ///< With the rank that is to print it.
    bool lets_rank_leave = false;  ///< The rank that asked need no longer wait for the others.
  };

  /// It borrows `ranks`, and keeps their `unresponsive` up to date.
  Inquiries(RankViews& ranks, int server_rank) : ranks_(ranks), server_rank_(server_rank) {}

  /// Returns the poll to send to all ranks, unless one is under way or the inquiry is a repeat.
  [[nodiscard]] std::optional<Poll> open(Open asked, Deadline now);

  /// The same for the server's own inquiry, if all ranks are blocked and it is time to look.
  [[nodiscard]] std::optional<Poll> look_for_deadlock(Deadline now);

  void note_answer(int rank, std::uint64_t poll);
  /// For a rank that has disconnected.
  void stop_awaiting(int rank);

  [[nodiscard]] bool empty() const { return open_.empty(); }

  /// Removes the oldest inquiry, if it has its answers or its time is up.
  [[nodiscard]] std::optional<Open> take_ready(Deadline now);

  /// For an inquiry that is not a report.
  [[nodiscard]] Verdict judge(const Open& asked);

 private:
  [[nodiscard]] bool is_answered(const Inquiry& inquiry) const;
  [[nodiscard]] Verdict judge_wait(int rank, const CallWait& wait, bool timed_out) const;

  RankViews& ranks_;
  int server_rank_;
  std::deque<Open> open_;
  std::uint64_t poll_ = 0;
  std::size_t awaited_answers_ = 0;  ///< How many ranks are `unresponsive`.
  std::set<std::tuple<std::string, CallKind, int, std::uint64_t>> stalled_calls_;
  std::set<int> saw_mismatch_;
  DeadlockDetector deadlocks_;
};

}  // namespace cohort::detail
