// Watches this rank's calls from the control plane's thread: reports them to the server, enforces
// their deadlines, and gets them out of the backend when the job fails.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "control/client.hpp"
#include "control/supervisor_link.hpp"
#include "health/activity.hpp"
#include "health/recorder.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// The verdict of a rank whose server does not answer about this wait.
Failure silent_server(const Wait& wait, bool timed_out);

/// The same failure as a rank tells it once rank 0, and with it the server, has left.
Failure without_server(Failure failure);

class Watchdog final : public Client::Observer {
 public:
  /// Ends a registration when it is dropped.
  using Ticket = std::shared_ptr<void>;

  Watchdog(Client& client, const Settings& settings, int rank, SupervisorLink link,
           const Activity& activity);

  [[nodiscard]] Ticket watch(const Recorder& recorder);

  /// `abort` runs on the watchdog's thread when the job fails, or at once if it has.
  [[nodiscard]] Ticket on_failure(std::function<void()> abort);

  /// Brings the server up to date, so that a report that follows is complete.
  void send_status();

  [[nodiscard]] bool has_call_in_progress();

  void tick() override;
  void polled(std::uint64_t poll) override;
  void failed(const Failure& failure, bool speaks) override;

 private:
  struct Watch {
    std::uint64_t reported = 0;  ///< The last call that the server knows of.
    std::uint64_t call = 0;      ///< The call that the fields below are about.
    Seconds waited{0};
    Seconds since_failure{0};
    bool announced = false;
    bool warned = false;
    bool timed_out = false;
    bool diagnosed = false;
    std::uint64_t stall_request = 0;
  };

  void send_status(std::uint64_t poll);
  void update_blocked_time(Seconds elapsed);
  [[nodiscard]] std::set<pid_t> blocked_threads() const;
  [[nodiscard]] bool is_blocked() const;
  [[nodiscard]] Blocked describe_blocked(bool in_full);
  void enforce_deadline(const Recorder& recorder, Watch& watch);
  void warn_of_stall(const Recorder& recorder, Watch& watch);
  void end_if_stuck(const Recorder& recorder, Watch& watch, Seconds elapsed);

  Client& client_;
  const Settings& settings_;
  int rank_;
  SupervisorLink link_;
  std::mutex mutex_;
  std::map<const Recorder*, Watch> watches_;
  std::map<std::uint64_t, std::function<void()>> aborts_;
  std::uint64_t last_abort_ = 0;
  const Activity& activity_;
  std::uint64_t progress_ = 0;
  Seconds blocked_for_{0};
  bool blocked_announced_ = false;
  std::optional<Failure> failure_;
  bool waits_announced_ = false;
  Deadline last_tick_ = activity_.clock.now();
  Deadline last_status_{};
};

}  // namespace cohort::detail
