// Starts a node's workers, watches them, and ends them all if one fails. Both a spawn and
// `cohort run` use it.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "control/failure.hpp"
#include "os/process.hpp"
#include "os/stopwatch.hpp"
#include "settings/settings.hpp"
#include "spawn/descendants.hpp"
#include "spawn/elastic_policy.hpp"
#include "spawn/supervisor_signals.hpp"
#include "spawn/worker_process.hpp"

namespace cohort::detail {

/// One process to start: `body` in a fork, or else `command`, which never passes through a shell.
struct WorkerSpec {
  int rank = 0;
  std::function<int()> body{};  ///< Returns the exit status.
  std::vector<std::string> command{};
  Environment environment{};  ///< Set on top of this process's variables.
  int output = -1;            ///< Replaces standard output, if set.
  int errors = -1;            ///< Replaces standard error, if set.
  /// Gives it a session of its own, so that a signal which is passed on reaches its children too,
  /// as a wrapper script needs. Without one it shares this process's terminal.
  bool own_session = false;
  /// Sent to it at the start, for `SupervisorLink::receive_task`.
  std::string task{};
  /// Descriptors that `command` inherits though they are close-on-exec.
  std::vector<int> inherits{};
  /// Makes it a failure to exit, even with status 0, without having sent a result.
  bool must_send_result = false;
  std::string folder{};      ///< Where `command` starts, if set and if it can be entered.
  std::vector<int> cpus{};   ///< If not empty, it runs only on these from its start.
  bool is_newcomer = false;  ///< It is to join an elastic job that runs already.
};

struct JobOutcome {
  /// The first cause, such as "rank 1 was killed by SIGSEGV". Its rank may be on another node.
  std::optional<Failure> failure;
  /// After a failure: the status of the worker that is blamed, as a shell would give it, or 1.
  int exit_status = 1;
  /// Whether the failure is that the command could not be executed, which no restart can mend.
  bool cannot_execute = false;
  /// The signal that asked this process to end, if one did; it was passed on to the workers.
  int signal = 0;
  /// Whether any worker was admitted to the job.
  bool has_joined = false;
  /// In an elastic job: how many ranks it had when the workers last knew, or else 0.
  int last_size = 0;
  /// For each worker, what it sent with `SupervisorLink::send_result`, if anything. Those that an
  /// elastic job has lost, or that have left it, have no entry.
  std::vector<std::string> results;
};

/// While it lives it handles SIGINT, SIGTERM, SIGHUP and SIGQUIT, and passes them on. The workers
/// and their descendants stop and continue with this process, and none outlives this object or
/// this process. It uses no thread.
///
/// The job fails if a worker ends badly, stays stopped for longer than its timeout, reports that it
/// lost output, or exits while another is waiting for it to join. An elastic job goes on without
/// such a worker, as `ElasticPolicy` decides.
class Supervisor {
 public:
  /// After a failure or SIGINT, workers have the setting `grace` between SIGTERM and SIGKILL. After
  /// a SIGTERM from outside, which they may take as a request to save and stop, they have
  /// `stop_grace`. Throws `Error` at a resource limit.
  Supervisor(Settings settings, const NodePlan& plan);
  ~Supervisor();

  /// Throws `Error` if the process cannot be made. A command that cannot be executed is a failure
  /// with status 127.
  void start(const WorkerSpec& spec);

  /// `replace` must `start` a worker like the one that had this rank at first, with `launch` in its
  /// variables.
  void on_replace(std::function<void(int rank, const ElasticLaunch& launch)> replace) {
    replace_ = std::move(replace);
  }

  /// Also passes on this signal, such as SIGUSR1, without taking it as a request to end.
  void forward(int signal);

  /// During `wait`, calls `on_readable` whenever `fd` is readable or closed, until it returns
  /// false.
  void watch(int fd, std::function<bool()> on_readable) { watched_[fd] = std::move(on_readable); }

  /// Ends the job for a cause that no worker will report. Returns whether this is the first cause,
  /// and so the one in the outcome.
  bool fail(int rank, std::string message);

  /// Returns when every worker has ended. Watched descriptors may still hold unread data.
  JobOutcome wait();

 private:
  [[noreturn]] void become_worker(const WorkerSpec& spec, const ProcessImage& image, int link,
                                  pid_t parent, const sigset_t& mask);

  // The steps of the loop in `wait`.
  void pass_on_signals();
  bool reap_workers();
  bool lets_job_go_on(const WorkerProcess& ended);
  void kill_unwanted_workers();
  void stop_with_workers();
  void check_stopped_workers();
  void check_for_early_exit();
  void send_if_due(int signal, Seconds& due);
  void sleep_until_event();

  [[nodiscard]] bool is_rank_still_stopping(const WorkerProcess& worker) const;
  [[nodiscard]] ProcessState state_of_wrapped_rank(const WorkerProcess& worker) const;
  [[nodiscard]] bool is_stopped(const WorkerProcess& worker) const;
  [[nodiscard]] bool has_failed() const { return first_to_fail_ != nullptr || outcome_.failure; }
  void tell_workers_to_end(int signal);
  void schedule_end();
  void kill_within(Seconds time);
  void let_descendants_finish();
  void blame_first_cause();

  const Settings settings_;
  const int world_size_;
  const std::string cannot_execute_frame_;  ///< Made early, since a forked child must not allocate.
  SupervisorSignals signals_;
  std::set<int> only_forwarded_;
  Descendants descendants_;
  std::list<WorkerProcess> workers_;
  std::map<int, std::function<bool()>> watched_;

  ElasticPolicy elastic_;
  std::function<void(int, const ElasticLaunch&)> replace_;
  /// The outcome, should an elastic job lose all of this node's workers.
  std::optional<JobOutcome> last_loss_;
  bool has_any_left_ = false;

  JobOutcome outcome_;
  const WorkerProcess* first_to_fail_ = nullptr;
  const WorkerProcess* stopped_at_failure_ = nullptr;

  // The times are readings of the stopwatch, so none passes while the whole job is stopped.
  Stopwatch stopwatch_;
  Seconds last_check_{0};
  Seconds terminate_at_ = forever;
  Seconds kill_at_ = forever;
};

}  // namespace cohort::detail
