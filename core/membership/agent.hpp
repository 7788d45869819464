// Runs a process's `Member` on a thread of its own, with a `Mailbox`, for the length of an elastic
// scope. So the ranks agree on a new generation whatever the application's threads are doing.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "membership/mailbox.hpp"
#include "membership/member.hpp"

namespace cohort::detail::membership {

/// Any thread may use it.
class Agent {
 public:
  struct Network {
    std::string token;
    Fd listener;            ///< At `Config::self.address`.
    std::string door_host;  ///< Numeric.
    /// Set if this host has the door's address: where to listen for it.
    std::optional<Endpoint> door_listener{};
    Fd open_door{};  ///< If this process listens at the door already.
  };

  /// Called after each change, on any thread and with the agent locked.
  using Observer = std::function<void(const Member& member)>;

  Agent(Config config, Network network, Observer observer);
  /// Withdraws, unless this process's part has ended.
  ~Agent();

  /// Returns `action(member)`, which runs with the agent locked.
  template <class Action>
  auto act(const Action& action) {
    const Turn turn(*this);
    return action(member_);
  }

  /// Waits until `is_done(member)`, and returns false if the deadline comes first.
  bool wait_until(Deadline deadline, const std::function<bool(const Member&)>& is_done);

  /// Waits until this process's part has ended, its last messages are out and its sockets closed.
  void await_end();

  /// Why the last attempt to reach the door has failed, if one has.
  std::optional<Mailbox::Trouble> door_trouble();

  /// From now on `count_commit` counts for the generation of this number.
  void enter(std::uint64_t number);

  /// Returns whether the ranks are to stop at this commit or a later one, which `last_commit` of
  /// the member will tell. It takes no lock.
  bool count_commit() noexcept {
    // Either the agent sees the commit, or this sees the agent's wish, since both first write.
    commits_.fetch_add(1);
    return is_pause_wanted_.load();
  }
  [[nodiscard]] std::uint64_t commits() const noexcept { return commits_; }

  /// Has the member ask to leave. A signal handler may call it.
  void request_leave() noexcept;

  void close_in_child() noexcept { mailbox_.close_in_child(); }

 private:
  /// Locks the agent. The member learns the time before and after, and all learn of its changes.
  class Turn {
   public:
    explicit Turn(Agent& agent);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Agent& agent_;
    std::lock_guard<std::mutex> lock_;
  };

  void run();
  void take(const Mailbox::Events& events);
  void try_to_hold_door();
  void answer_pause();

  Mailbox mailbox_;
  std::optional<Endpoint> door_listener_;  ///< Reset once this process listens there.
  Deadline try_door_at_{};
  const Observer observer_;
  std::atomic<std::uint64_t> commits_ = 0;
  std::atomic<bool> is_pause_wanted_ = false;
  std::atomic<bool> is_leave_requested_ = false;

  std::mutex mutex_;  // Guards the fields down to `door_trouble_`.
  std::condition_variable changed_;
  Member member_;
  std::optional<std::uint64_t> entered_;
  std::optional<std::uint64_t> paused_in_;  ///< The generation that `is_pause_wanted_` is about.
  std::optional<Mailbox::Trouble> door_trouble_;

  std::atomic<std::thread::id> own_thread_;
  std::once_flag joined_;
  std::thread thread_;
};

}  // namespace cohort::detail::membership
