// A process's search for its job, until it is a member. It applies at the job's door and to the
// contacts that it knows, and follows the directions that it gets.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "membership/config.hpp"

namespace cohort::detail::membership {

class Applicant {
 public:
  using Send = std::function<void(const Endpoint& to, Message message)>;

  /// It borrows `config`.
  Applicant(const Config& config, Send send, Deadline now);

  void follow(const Envelope& envelope, const Directions& directions, Deadline now);
  /// For the process that holds the door: the job's founder has applied there.
  void note_founder(const Endpoint& address);
  void note_refusal(const Endpoint& address);
  /// This process has not been running, so the job's silence until now means nothing.
  void forgive_silence(Deadline now) { heard_at_ = now; }

  /// From now on it may be admitted to a running job that tracks such a state.
  void offer(std::string state);
  /// Has the next `advance` apply, without waiting for its time.
  void hurry() { apply_at_ = {}; }

  void advance(Deadline now);
  [[nodiscard]] Deadline next_application() const { return apply_at_; }

  /// Whether the job runs already, so that this process can only join it at a commit.
  [[nodiscard]] bool is_newcomer() const { return application_.launch_rank < 0; }
  /// Whether it is a newcomer whose job has not answered for too long.
  [[nodiscard]] bool has_lost_job(Deadline now) const;
  /// What it can tell other applicants.
  [[nodiscard]] const Directions& directions() const { return directions_; }

 private:
  void set_contacts(std::vector<Endpoint> contacts);

  const Config& config_;
  Send send_;
  Application application_;
  Directions directions_;
  std::set<std::string> refused_;  ///< The addresses of contacts that are dead.
  Deadline heard_at_;
  Deadline apply_at_{};
  Clock::duration backoff_ = std::chrono::milliseconds(1);
};

}  // namespace cohort::detail::membership
