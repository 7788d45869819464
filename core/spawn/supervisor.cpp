#include "spawn/supervisor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "control/supervisor_link.hpp"
#include "os/frames.hpp"
#include "os/printing.hpp"
#include "os/records.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// The surviving ranks hear of a failure from the control plane. They get this long to unwind by
// themselves before SIGTERM cuts that short.
constexpr auto unwinding_time = 500ms;

// A rank that times out on a stopped one can name the call, so the supervisor's own timeout for a
// stopped worker is longer by this much.
constexpr auto head_start_for_ranks = 4s;

// After a job's success, a filter such as gzip that a worker has written to may still be at work.
constexpr auto time_for_descendants = 1s;

}  // namespace

Supervisor::Supervisor(Settings settings, const NodePlan& plan)
    : settings_(std::move(settings)),
      world_size_(plan.world_size()),
      cannot_execute_frame_(make_frame(encode_record(LinkMessage(LinkCannotExecute{})))),
      elastic_(settings_, plan) {
  if (descendants_.can_mark()) return;
  settings_.log.warning(
      "the workers' children may outlive the job: cohort cannot follow them while the hard "
      "limits on file locks (ulimit -Hx) and real-time CPU time (ulimit -HR) are both finite");
}

Supervisor::~Supervisor() {
  tell_workers_to_end(SIGKILL);
  for (WorkerProcess& worker : workers_) {
    while (!worker.status) worker.reap(0);
  }
  // Killing the descendants may take long, and Ctrl-C must work meanwhile.
  signals_.release();
}

void Supervisor::start(const WorkerSpec& spec) {
  auto [ours, theirs] = socket_pair();
  Environment environment;
  if (!spec.body) {
    environment = spec.environment;
    environment[link_variable] = SupervisorLink::name_of(theirs.get());
    environment.merge(current_environment());
  }
  const ProcessImage image(spec.command, environment);
  // Made here, since a forked child must not allocate.
  const std::string unbound_warning = fmt::format(
      "warning: rank {} runs unbound, since the system has refused to set its CPU affinity",
      spec.rank);
  flush_output();

  const pid_t parent = ::getpid();
  sigset_t mask;
  const pid_t pid = fork_with_signals_blocked(mask);
  if (pid == 0) {
    ours.reset();
    const bool is_refused = !spec.cpus.empty() && !set_allowed_cpus(spec.cpus);
    if (is_refused && settings_.log.level >= COHORT_LOG_WARNING) print_line(unbound_warning);
    become_worker(spec, image, theirs.get(), parent, mask);
  }
  if (pid < 0) throw_errno(fmt::format("cannot start rank {}", spec.rank));

  theirs.reset();
  WorkerProcess& worker = workers_.emplace_back(
      WorkerProcess{spec.rank, world_size_, pid, spec.own_session, spec.must_send_result,
                    std::move(ours), settings_.stall_warning, settings_.timeout});
  if (spec.is_newcomer) worker.elastic.standing = LinkElastic::Standing::newcomer;
  if (!spec.task.empty()) send_frame(worker.link.get(), spec.task, deadline_in(10min));
}

void Supervisor::become_worker(const WorkerSpec& spec, const ProcessImage& image, int link,
                               pid_t parent, const sigset_t& mask) {
  signals_.release();
  descendants_.mark_this_process();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);
  if (spec.own_session) ::setsid();
  if (spec.output >= 0) ::dup2(spec.output, STDOUT_FILENO);
  if (spec.errors >= 0) ::dup2(spec.errors, STDERR_FILENO);
  ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  if (!spec.body) {
    ::fcntl(link, F_SETFD, 0);
    for (const int fd : spec.inherits) ::fcntl(fd, F_SETFD, 0);
    if (!spec.folder.empty()) std::ignore = ::chdir(spec.folder.c_str());
    const int status = image.exec();
    send_all(link, cannot_execute_frame_, deadline_in(1s));
    ::_exit(status);
  }
  for (WorkerProcess& worker : workers_) worker.link.reset();
  for (const auto& [name, value] : spec.environment) ::setenv(name.c_str(), value.c_str(), 1);
  ::setenv(link_variable, SupervisorLink::name_of(link).c_str(), 1);
  ::_exit([&]() noexcept { return spec.body(); }());
}

void Supervisor::forward(int signal) {
  only_forwarded_.insert(signal);
  signals_.also_catch(signal);
}

bool Supervisor::fail(int rank, std::string message) {
  if (has_failed()) return false;
  schedule_end();
  outcome_.failure = Failure{.rank = rank, .message = std::move(message)};
  return true;
}

JobOutcome Supervisor::wait() {
  while (true) {
    pass_on_signals();
    if (!reap_workers()) break;
    stop_with_workers();
    check_stopped_workers();
    kill_unwanted_workers();
    check_for_early_exit();
    send_if_due(SIGTERM, terminate_at_);
    send_if_due(SIGKILL, kill_at_);
    sleep_until_event();
  }
  if (!has_failed() && workers_.empty() && last_loss_ && !has_any_left_) {
    outcome_.failure = last_loss_->failure;
    outcome_.exit_status = last_loss_->exit_status;
  }
  if (!has_failed()) let_descendants_finish();
  pass_on_signals();
  if (first_to_fail_ != nullptr) blame_first_cause();
  outcome_.last_size = elastic_.last_size();
  for (WorkerProcess& worker : workers_) {
    outcome_.results.push_back(std::move(worker.result).value_or(""));
    outcome_.has_joined = outcome_.has_joined || worker.scopes_joined > 0;
  }
  return std::move(outcome_);
}

void Supervisor::pass_on_signals() {
  while (const auto signal = signals_.next()) {
    if (only_forwarded_.contains(*signal)) {
      for (const WorkerProcess& worker : workers_) worker.send_signal(*signal);
      continue;
    }
    if (outcome_.signal == 0) outcome_.signal = *signal;
    tell_workers_to_end(*signal);
    kill_within(signal == SIGTERM ? settings_.stop_grace : settings_.grace);
  }
}

// Returns whether any worker is still running.
bool Supervisor::reap_workers() {
  for (auto next = workers_.begin(); next != workers_.end();) {
    const auto current = next++;
    WorkerProcess& worker = *current;
    if (is_rank_still_stopping(worker) || !worker.reap(WNOHANG) || has_failed()) continue;
    if (lets_job_go_on(worker)) {
      workers_.erase(current);
      continue;
    }
    if (!worker.has_failed()) continue;
    schedule_end();
    first_to_fail_ = &worker;
    for (const WorkerProcess& other : workers_) {
      if (is_stopped(other)) stopped_at_failure_ = &other;
    }
  }
  return std::ranges::any_of(workers_, [](const WorkerProcess& worker) { return !worker.status; });
}

// SIGTERM ends a wrapper script at once. Reaping that would kill the rank that it has started,
// which may be saving its state or waiting for a commit at which to leave.
bool Supervisor::is_rank_still_stopping(const WorkerProcess& worker) const {
  return outcome_.signal == SIGTERM && kill_at_ != forever &&
         state_of_wrapped_rank(worker) != ProcessState::ended;
}

// `ended` unless the worker is a wrapper script whose rank is among this job's processes.
ProcessState Supervisor::state_of_wrapped_rank(const WorkerProcess& worker) const {
  const bool is_ours = worker.is_wrapper() && descendants_.includes(worker.rank_pid);
  return is_ours ? state_of(worker.rank_pid) : ProcessState::ended;
}

// Returns whether the worker's end is neither a success nor a failure, and replaces it if it can.
bool Supervisor::lets_job_go_on(const WorkerProcess& ended) {
  for (WorkerProcess& worker : workers_) worker.read_link();
  elastic_.update(workers_);
  const ElasticPolicy::End end = elastic_.judge(ended);
  has_any_left_ = has_any_left_ || (ended.elastic.standing == LinkElastic::Standing::left &&
                                    ended.elastic.rank >= 0);
  if (end != ElasticPolicy::End::loss) return end == ElasticPolicy::End::quiet;

  std::string text = ended.kill_reason.value_or(ended.cause.message);
  if (text.empty()) text = ended.describe_end();
  if (ended.elastic.standing == LinkElastic::Standing::newcomer)
    text = "a worker that was to join the job has ended: " + text;
  // The end of a newcomer is seldom why a node has no rank left.
  if (!last_loss_ || ended.elastic.rank >= 0) {
    last_loss_.emplace();
    last_loss_->failure = {.rank = ended.rank, .message = "no rank is left on this node: " + text};
    last_loss_->exit_status = ended.exit_status();
  }
  const auto launch =
      outcome_.signal == 0 && replace_ ? elastic_.replace(ended, workers_) : std::nullopt;
  if (launch) {
    text += fmt::format("; starting replacement {} of {}", launch->replacements,
                        elastic_.replacements_allowed());
  } else if (elastic_.is_too_late()) {
    text += "; no replacement can join once the first Elastic::run has ended";
  }
  if (can_print(0s)) settings_.log.warning(text);
  try {
    if (launch) replace_(ended.first_rank, *launch);
  } catch (const Error&) {
    if (can_print(0s)) settings_.log.warning(text_of(std::current_exception()));
  }
  return true;
}

void Supervisor::kill_unwanted_workers() {
  elastic_.update(workers_);
  for (WorkerProcess& worker : workers_) {
    if (worker.status || worker.kill_reason) continue;
    worker.kill_reason = elastic_.reason_to_kill(worker, workers_);
    if (worker.kill_reason) worker.send_signal(SIGKILL);
  }
}

// Job control: if this process has been asked to stop, the whole job stops and continues with it.
void Supervisor::stop_with_workers() {
  const int signal = SupervisorSignals::pending_stop();
  if (signal == 0) return;
  // A terminal has signalled this process's whole group already, and a handler there may be tidying
  // up, so that group gets no SIGSTOP.
  const bool from_terminal = signal != SIGSTOP;
  for (const WorkerProcess& worker : workers_) {
    if (worker.own_session || !from_terminal) worker.send_signal(SIGSTOP);
  }
  descendants_.signal_with_nested_jobs(SIGSTOP, from_terminal ? ::getpgrp() : -1);
  SupervisorSignals::obey_pending_stop();
  descendants_.signal_with_nested_jobs(SIGCONT);
  for (const WorkerProcess& worker : workers_) worker.send_signal(SIGCONT);
}

// Ranks that wait for a stopped rank report it themselves. This check is for when none is waiting.
void Supervisor::check_stopped_workers() {
  const Seconds now = stopwatch_.elapsed();
  const Seconds elapsed = now - std::exchange(last_check_, now);
  const auto is_at_work = [](const WorkerProcess& worker) {
    return !worker.status && !worker.result && worker.stopped_for == 0s;
  };
  for (WorkerProcess& worker : workers_) {
    worker.stopped_for = is_stopped(worker) ? worker.stopped_for + elapsed : 0s;
    if (worker.elastic.standing == LinkElastic::Standing::dropped) worker.dropped_for += elapsed;
    const auto text = [&](Seconds time) {
      return fmt::format("rank {} has been stopped for {}", worker.rank, name_duration(time));
    };
    if (worker.stopped_for < worker.stall_warning) {
      worker.is_past_warning = false;
    } else if (!std::exchange(worker.is_past_warning, true) &&
               std::ranges::none_of(workers_, is_at_work) && can_print(0s)) {
      settings_.log.warning(text(worker.stall_warning));
    }
    if (worker.stopped_for > worker.timeout + head_start_for_ranks) {
      fail(worker.rank, text(worker.timeout));
    }
  }
}

// An exit with status 0 becomes a failure once another worker is joining a scope that the one which
// has exited never joined.
void Supervisor::check_for_early_exit() {
  if (has_failed()) return;
  int latest_scope = -1;
  for (const WorkerProcess& worker : workers_) {
    if (!worker.status) latest_scope = std::max(latest_scope, worker.joining.value_or(-1));
  }
  const auto missing = std::ranges::find_if(workers_, [&](const WorkerProcess& worker) {
    return worker.status && worker.scopes_joined <= latest_scope;
  });
  if (missing == workers_.end()) return;
  fail(missing->rank, missing->describe_end());
  // The joining workers tell the other nodes, which would otherwise blame them for being ended.
  const std::string cause = encode_record(LinkCause{missing->rank, missing->describe_end()});
  for (const WorkerProcess& worker : workers_) {
    if (worker.joining) send_frame(worker.link.get(), cause, Clock::now());
  }
}

void Supervisor::send_if_due(int signal, Seconds& due) {
  if (stopwatch_.elapsed() < due) return;
  tell_workers_to_end(signal);
  due = forever;
}

void Supervisor::sleep_until_event() {
  std::vector<pollfd> polled{{signals_.fd(), POLLIN, 0}};
  for (const WorkerProcess& worker : workers_) polled.push_back({worker.link.get(), POLLIN, 0});
  for (const auto& [fd, on_readable] : watched_) polled.push_back({fd, POLLIN, 0});
  // The sleep is always short, so it does no harm if another thread takes SIGCHLD with sigwait.
  const Deadline wake = stopwatch_.next_reading(std::min(terminate_at_, kill_at_));
  ::poll(polled.data(), polled.size(), milliseconds_until(wake));
  auto entry = polled.begin() + 1;
  for (WorkerProcess& worker : workers_) {
    if ((entry++)->revents != 0) worker.read_link();
  }
  for (; entry != polled.end(); ++entry) {
    if (entry->revents != 0 && !watched_.at(entry->fd)()) watched_.erase(entry->fd);
  }
}

// Under a wrapper script, the rank is a descendant of the worker, and either may be stopped.
bool Supervisor::is_stopped(const WorkerProcess& worker) const {
  if (worker.status) return false;
  siginfo_t info{};
  ::waitid(P_PID, worker.pid, &info, WSTOPPED | WNOHANG | WNOWAIT);
  return info.si_pid != 0 || state_of_wrapped_rank(worker) == ProcessState::stopped;
}

void Supervisor::tell_workers_to_end(int signal) {
  for (WorkerProcess& worker : workers_) {
    worker.send_signal(signal);
    worker.send_signal(SIGCONT);
    worker.was_told_to_end = worker.was_told_to_end || !worker.status;
  }
}

void Supervisor::schedule_end() {
  const Seconds unwinding = elastic_.is_short_of_ranks()
                                ? settings_.stop_grace
                                : std::min<Seconds>(unwinding_time, settings_.grace);
  terminate_at_ = stopwatch_.elapsed() + unwinding;
  kill_within(unwinding + settings_.grace);
}

void Supervisor::kill_within(Seconds time) {
  kill_at_ = std::min(kill_at_, stopwatch_.elapsed() + time);
}

void Supervisor::let_descendants_finish() {
  const int left = descendants_.await_end(std::min<Seconds>(time_for_descendants, settings_.grace));
  if (left == 0 || !can_print(0s)) return;
  settings_.log.warning(fmt::format("killing {} process{} that the workers have left running", left,
                                    left == 1 ? "" : "es"));
}

// The first worker to end badly has often only been the first to hear of another rank's failure. If
// that rank is on this node, its own end says more.
void Supervisor::blame_first_cause() {
  const WorkerProcess* blamed = first_to_fail_;
  Failure failure = blamed->cause;
  if (failure.message.empty()) {
    failure = {.rank = blamed->rank, .message = blamed->describe_end()};
    outcome_.cannot_execute = blamed->cannot_execute;
  } else if (failure.rank >= 0) {
    for (const WorkerProcess& worker : workers_) {
      if (worker.rank != failure.rank || !worker.has_failed() || worker.was_told_to_end) continue;
      blamed = &worker;
      if (worker.cause.message.empty()) {
        failure.message = worker.describe_end();
      } else if (worker.cause.rank == worker.rank) {
        failure.message = worker.cause.message;
      }
    }
  } else if (stopped_at_failure_ != nullptr) {
    // Inside MPI_Init, say, the ranks cannot tell whom they are waiting for.
    failure.rank = stopped_at_failure_->rank;
    failure.message += fmt::format("; rank {} is stopped", failure.rank);
  }
  outcome_.failure = std::move(failure);
  outcome_.exit_status = blamed->exit_status();
}

}  // namespace cohort::detail
