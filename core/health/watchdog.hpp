// Watches this rank's calls from the control client's thread. It tells the server what they wait
// for, warns of stalls, enforces timeouts, and ends the process if a call outlives the job's
// failure. A rank also fails its job through it, so that the server hears of the rank's last calls
// before the cause.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "control/client.hpp"
#include "control/supervisor_link.hpp"
#include "health/activity.hpp"
#include "health/recorder.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// The cause that a rank gives for a stall or timeout about which the server does not answer.
Failure blame_silent_server(const Client& client, const CallWait& wait, bool timed_out);

/// Any thread may use it. Until its client has been started it watches nothing, and a failure is
/// only thrown, not kept.
class Watchdog final : private Client::Observer {
 public:
  Watchdog(Client& client, const Settings& settings)
      : client_(client), failure_(client.failure()), settings_(settings) {}

  /// Starts the client on this rank's admitted connection.
  void start(Fd connection, int rank, int server_rank);

  [[nodiscard]] Registration watch(const Recorder& recorder);

  /// Fails the job, and throws its first cause, which may be another.
  [[noreturn]] void fail(const Failure& failure);
  /// The same without throwing, for a caller that has an exception of its own or is exiting.
  void report(const Failure& failure);

  /// Fails the job with "rank N " and `fault`, for a caller that cannot tell the application.
  void report_own_fault(const std::string& fault) noexcept;

  /// Fails the job in the call that is in progress on `recorder`. The server asks all ranks and
  /// works out the cause. `text` is the backend's error, if there is one.
  [[noreturn]] void fail_call(const Recorder& recorder, Inquiry::Reason reason,
                              const std::string& text);
  /// The same without waiting for the cause, or throwing it.
  void report_call(const Recorder& recorder, Inquiry::Reason reason, const std::string& text);

  /// For a destructor that runs during stack unwinding, and holds an `Activity::Waiting`. Returns
  /// once `done()` or the job has failed. The application may yet catch the exception, so slow
  /// ranks are waited for. But if all ranks are deadlocked, they wait for a call that the exception
  /// has skipped, and the server blames this rank.
  void wait_while_unwinding(const std::function<bool()>& done);

  /// Whether the server blamed this rank during `wait_while_unwinding`. It did so without knowing
  /// the text of the exception.
  [[nodiscard]] bool was_blamed_while_unwinding() const { return was_blamed_while_unwinding_; }

  /// Brings the server up to date on this rank's calls.
  void send_status() { polled(0); }

  [[nodiscard]] bool has_call_in_progress();
  [[nodiscard]] FailureLatch& failure() const { return failure_; }

  /// Only in an elastic job, and set before `start`. It hears of the failure before the latch is
  /// set, and returns whether the job goes on without this generation.
  std::function<bool(const Failure&)> survives;

  Activity activity;
  /// Set in a child that a rank has forked, where none of the job's threads exists.
  std::atomic<bool> is_in_forked_child = false;

 private:
  // What is known about one recorder.
  struct Watch {
    std::uint64_t reported = 0;  ///< The last call that the server knows of.
    std::uint64_t call = 0;      ///< The call that the fields below are about.
    Seconds waited{0};
    Seconds since_failure{0};
    bool announced = false;  ///< The server knows that the call is waiting.
    bool warned = false;
    bool timed_out = false;
    bool printed_as_stuck = false;
    std::uint64_t stall_request = 0;  ///< The inquiry whose answer shows that the server is alive.
  };

  void tick() override;
  void polled(std::uint64_t poll) override;
  void failed(const Failure& failure, bool must_print) override;

  // These need the mutex.
  void send_status(std::uint64_t poll);
  void update_blocked_time(Seconds elapsed);
  [[nodiscard]] std::set<pid_t> blocked_threads() const;
  [[nodiscard]] bool is_blocked() const;
  [[nodiscard]] Blocked describe_blocked(bool in_full);
  void enforce_timeout(const Recorder& recorder, Watch& watch);
  void warn_of_stall(const Recorder& recorder, Watch& watch);
  void exit_if_stuck(const Recorder& recorder, Watch& watch, Seconds elapsed);

  Client& client_;
  FailureLatch& failure_;
  const Settings& settings_;
  SupervisorLink supervisor_;
  std::atomic<bool> was_blamed_while_unwinding_ = false;

  std::mutex mutex_;
  std::map<const Recorder*, Watch> watches_;
  std::uint64_t progress_ = 0;  ///< Changes whenever a call begins or ends.
  Seconds blocked_for_{0};
  // What the last status said.
  bool blocked_announced_ = false;
  bool waits_announced_ = false;
  Deadline last_status_{};
  Deadline last_tick_{};
};

/// While it lives, the watchdog treats this rank's start-up as a call in progress.
class StartupWatch {
 public:
  StartupWatch(Watchdog& watchdog, Seconds timeout) : registration_(watchdog.watch(recorder_)) {
    cohort_signature none{};
    recorder_.enter(none, {}, timeout);
  }

  [[nodiscard]] const Recorder& recorder() const { return recorder_; }

 private:
  Recorder recorder_{CallWait{CallKind::start, std::string(world_id)}};
  Registration registration_;
};

}  // namespace cohort::detail
