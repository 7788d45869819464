// Watches this rank's calls from the control plane's thread: reports them to the server, enforces
// their deadlines, and gets them out of the backend when the job fails.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "control/client.hpp"
#include "job/recorder.hpp"
#include "settings/settings.hpp"
#include "spawn/link.hpp"

namespace cohort::detail {

/// The verdict of a rank whose server does not answer about this wait.
Failure silent_server(const Wait& wait, bool timed_out);

/// What the recorders do not show of whether a rank is stuck.
struct Activity {
  /// While it lives, one of the application's threads waits for an async or named operation.
  class Waiting {
   public:
    explicit Waiting(Activity& activity) noexcept : activity_(activity) { ++activity_.waiting; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { --activity_.waiting; }

   private:
    Activity& activity_;
  };

  std::atomic<int> waiting = 0;
  std::atomic<std::uint64_t> named_batches = 0;  ///< How many the coordinators have finished.
};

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
  void failed(const Failure& failure, bool from_server) override;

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
  [[nodiscard]] bool is_stuck();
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
  Deadline last_progress_ = Clock::now();
  std::optional<Failure> failure_;
  bool waits_announced_ = false;
  Deadline last_tick_ = Clock::now();
  Deadline last_status_{};
};

}  // namespace cohort::detail
