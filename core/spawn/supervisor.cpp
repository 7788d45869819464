#include "spawn/supervisor.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <set>

#include "control/supervisor_link.hpp"
#include "os/frames.hpp"
#include "os/process.hpp"
#include "os/records.hpp"
#include "os/signals.hpp"
#include "os/socket.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "spawn/descendants.hpp"
#include "spawn/worker_process.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// Survivors hear of a failure from the control plane. They get this long to unwind by themselves
// before SIGTERM cuts that short.
constexpr auto unwinding_time = 500ms;

// Ranks that wait for a stopped one give a fuller account, so they get this head start.
constexpr auto peers_first = 4s;

// After a job's success, a filter such as gzip that a worker has written to may still be at work.
constexpr auto time_for_descendants = 1s;

std::atomic<int> signal_socket = -1;

void note_signal(int signal) {
  const int saved = errno;
  const auto code = static_cast<char>(signal);
  ::send(signal_socket, &code, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

// The signal with which this process is to stop once it has stopped its workers, or 0.
std::atomic<int> stop_wanted = 0;

// A terminal's stop signal keeps its meaning, by which the kernel drops it where no shell could
// continue the job. Whoever sends one with kill can send SIGCONT too, so that one always stops.
void note_job_control(int signal, siginfo_t* info, void* /*context*/) {
  stop_wanted = signal == SIGCONT ? 0 : info->si_code == SI_KERNEL ? signal : SIGSTOP;
  note_signal(SIGCHLD);
}

}  // namespace

struct Supervisor::State {
  const Settings settings;
  const int world_size;
  Descendants descendants{};
  std::pair<Fd, Fd> signals = socket_pair();
  SignalHandlers handlers{};
  std::set<int> only_forwarded{};
  std::list<WorkerProcess> workers{};
  std::map<int, std::function<bool()>> watched{};
  const WorkerProcess* first_to_fail = nullptr;
  const WorkerProcess* stopped_at_failure = nullptr;
  JobOutcome outcome{};
  const std::string cannot_execute_frame =
      make_frame(encode_record(LinkMessage(LinkCannotExecute{})));

  // These times are readings of the stopwatch, so none passes while the whole job is stopped.
  Stopwatch stopwatch{};
  Seconds last_look{0};
  Seconds terminate_at = forever;
  Seconds kill_at = forever;
  bool is_ending = false;

  void fail(JobFailure failure) {
    if (first_to_fail == nullptr && !outcome.failure) outcome.failure = std::move(failure);
    begin_to_end();
  }

  void note_failure_of(const WorkerProcess& worker) {
    if (first_to_fail != nullptr) return;
    first_to_fail = &worker;
    for (const WorkerProcess& other : workers) {
      if (is_stopped(other)) stopped_at_failure = &other;
    }
    begin_to_end();
  }

  [[nodiscard]] bool is_stopped(const WorkerProcess& worker) const {
    const pid_t rank = worker.rank_pid;
    const bool is_wrapped = !worker.status && rank > 0 && rank != worker.pid;
    return worker.is_stopped() ||
           (is_wrapped && descendants.includes(rank) && state_of(rank) == ProcessState::stopped);
  }

  // This covers the moments at which no other rank is waiting for a stopped one.
  void look_for_stops() {
    const Seconds now = stopwatch.elapsed();
    const Seconds elapsed = now - std::exchange(last_look, now);
    const auto is_at_work = [](const WorkerProcess& worker) {
      return !worker.status && !worker.result && worker.stopped_for == 0s;
    };
    for (WorkerProcess& worker : workers) {
      worker.stopped_for = is_stopped(worker) ? worker.stopped_for + elapsed : 0s;
      const auto text = [&](Seconds time) {
        return fmt::format("rank {} has been stopped for {}", worker.rank, name_duration(time));
      };
      if (worker.stopped_for < worker.stall_warning) {
        worker.was_warned_of = false;
      } else if (!std::exchange(worker.was_warned_of, true) &&
                 std::none_of(workers.begin(), workers.end(), is_at_work) && can_print(0s)) {
        settings.log.warning(text(worker.stall_warning));
      }
      if (worker.stopped_for > worker.timeout + peers_first)
        fail({worker.rank, text(worker.timeout)});
    }
  }

  // An exit with status 0 is a failure only once another worker joins a scope that needs this one.
  void look_for_absentees() {
    if (is_ending) return;
    int latest_scope = -1;
    for (const WorkerProcess& worker : workers) {
      if (!worker.status) latest_scope = std::max(latest_scope, worker.joining.value_or(-1));
    }
    const auto absent = std::find_if(workers.begin(), workers.end(), [&](const auto& worker) {
      return worker.status && worker.admissions <= latest_scope;
    });
    if (absent == workers.end()) return;
    const JobFailure failure{absent->rank, absent->describe_end()};
    // They pass it on to the other nodes, which would otherwise blame those that are ended here.
    for (const WorkerProcess& worker : workers) {
      if (worker.joining) worker.send_failure(failure);
    }
    fail(failure);
  }

  void stop_with_workers() {
    const int signal = stop_wanted;
    if (signal == 0) return;
    // The terminal has signalled this process's group, where a handler may be tidying up.
    const bool from_terminal = signal != SIGSTOP;
    for (const WorkerProcess& worker : workers) {
      if (worker.own_session || !from_terminal) worker.send_signal(SIGSTOP);
    }
    descendants.signal_with_nested_jobs(SIGSTOP, from_terminal ? ::getpgrp() : -1);
    if (stop_wanted.exchange(0) != 0) stop_this_process(signal);
    descendants.signal_with_nested_jobs(SIGCONT);
    for (const WorkerProcess& worker : workers) worker.send_signal(SIGCONT);
  }

  void let_descendants_finish() {
    const int left = descendants.await_end(std::min<Seconds>(time_for_descendants, settings.grace));
    if (left == 0 || !can_print(0s)) return;
    settings.log.warning(fmt::format("killing {} process{} that the workers have left running",
                                     left, left == 1 ? "" : "es"));
  }

  void handle(int signal) {
    if (!SignalHandlers::is_ignored(signal)) handlers.install(signal, note_signal);
  }

  [[noreturn]] void become(const Child& child, const ProcessImage& image, int link, pid_t parent,
                           const sigset_t& mask) {
    handlers.restore();
    descendants.mark_this_process();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    if (child.own_session) ::setsid();
    if (child.output >= 0) ::dup2(child.output, STDOUT_FILENO);
    if (child.errors >= 0) ::dup2(child.errors, STDERR_FILENO);
    ::pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    if (!child.body) {
      ::fcntl(link, F_SETFD, 0);
      for (const int fd : child.keep) ::fcntl(fd, F_SETFD, 0);
      if (!child.folder.empty()) std::ignore = ::chdir(child.folder.c_str());
      image.try_exec();
      send_all(link, cannot_execute_frame, deadline_in(1s));
      ::_exit(ProcessImage::cannot_execute);
    }
    signals = {};
    for (WorkerProcess& worker : workers) worker.link.reset();
    for (const auto& [name, value] : child.environment) ::setenv(name.c_str(), value.c_str(), 1);
    ::setenv(link_variable, SupervisorLink::name_of(link).c_str(), 1);
    ::_exit([&]() noexcept { return child.body(); }());
  }

  void signal_all(int signal) {
    for (WorkerProcess& worker : workers) {
      worker.send_signal(signal);
      worker.send_signal(SIGCONT);
      worker.was_told_to_end = worker.was_told_to_end || !worker.status;
    }
  }

  void kill_within(Seconds time) { kill_at = std::min(kill_at, stopwatch.elapsed() + time); }

  void begin_to_end() {
    if (std::exchange(is_ending, true)) return;
    const Seconds unwinding = std::min<Seconds>(unwinding_time, settings.grace);
    terminate_at = stopwatch.elapsed() + unwinding;
    kill_within(unwinding + settings.grace);
  }

  void signal_all_if_due(Seconds& due, int signal) {
    if (stopwatch.elapsed() < due) return;
    signal_all(signal);
    due = forever;
  }

  void take_signals() {
    char code = 0;
    while (::recv(signals.first.get(), &code, 1, MSG_DONTWAIT) == 1) {
      if (only_forwarded.contains(code)) {
        for (const WorkerProcess& worker : workers) worker.send_signal(code);
      } else if (code != SIGCHLD) {
        if (outcome.signal == 0) outcome.signal = static_cast<unsigned char>(code);
        signal_all(code);
        kill_within(code == SIGTERM ? settings.stop_grace : settings.grace);
      }
    }
  }

  void sleep() {
    std::vector<pollfd> polled{{signals.first.get(), POLLIN, 0}};
    for (const WorkerProcess& worker : workers) polled.push_back({worker.link.get(), POLLIN, 0});
    for (const auto& [fd, on_readable] : watched) polled.push_back({fd, POLLIN, 0});
    // It never sleeps for long, so it also copes with a thread that takes SIGCHLD with sigwait.
    const Deadline wake = stopwatch.next_reading(std::min(terminate_at, kill_at));
    ::poll(polled.data(), polled.size(), milliseconds_until(wake));
    auto entry = polled.begin() + 1;
    for (WorkerProcess& worker : workers) {
      if ((entry++)->revents != 0) worker.read_link();
    }
    for (; entry != polled.end(); ++entry) {
      if (entry->revents != 0 && !watched.at(entry->fd)()) watched.erase(entry->fd);
    }
  }

  // The first worker to end badly is often only the first to have heard of the cause.
  [[nodiscard]] JobFailure first_cause() const {
    const WorkerProcess* blamed = first_to_fail;
    JobFailure failure = blamed->cause;
    if (failure.message.empty())
      return {blamed->rank, blamed->describe_end(), blamed->exit_status(), blamed->cannot_execute};
    for (const WorkerProcess& worker : workers) {
      if (worker.rank != failure.rank || !worker.has_failed() || worker.was_told_to_end) continue;
      blamed = &worker;
      if (worker.cause.message.empty()) {
        failure.message = worker.describe_end();
      } else if (worker.cause.rank == worker.rank) {
        failure.message = worker.cause.message;
      }
    }
    // Inside MPI_Init, say, the ranks cannot tell whom they are waiting for.
    if (failure.rank < 0 && stopped_at_failure != nullptr) {
      failure.rank = stopped_at_failure->rank;
      failure.message += fmt::format("; rank {} is stopped", failure.rank);
    }
    failure.exit_status = blamed->exit_status();
    return failure;
  }
};

Supervisor::Supervisor(const Settings& settings, int world_size)
    : state_(new State{settings, world_size}) {
  if (!state_->descendants.can_mark()) {
    settings.log.warning(
        "the workers' children may outlive the job: cohort cannot follow them while the hard "
        "limits on file locks (ulimit -Hx) and real-time CPU time (ulimit -HR) are both finite");
  }
  stop_wanted = 0;
  signal_socket = state_->signals.second.get();
  state_->handlers.install(SIGCHLD, note_signal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) state_->handle(signal);
  // An application that handles these has its own idea of job control, which its workers share.
  for (const int signal : {SIGTSTP, SIGTTIN, SIGCONT}) {
    if (SignalHandlers::has_default_action(signal))
      state_->handlers.install(signal, note_job_control);
  }
}

Supervisor::~Supervisor() {
  state_->signal_all(SIGKILL);
  for (WorkerProcess& worker : state_->workers) {
    while (!worker.status) worker.reap(0);
  }
  state_->handlers.restore();
  signal_socket = -1;
  state_.reset();
  if (const int signal = stop_wanted.exchange(0)) stop_this_process(signal);
  // The application's own children may have ended while its handler was away.
  ::kill(::getpid(), SIGCHLD);
}

void Supervisor::start(const Child& child) {
  auto [ours, theirs] = socket_pair();
  Environment environment;
  if (!child.body) {
    environment = child.environment;
    environment[link_variable] = SupervisorLink::name_of(theirs.get());
    environment.merge(current_environment());
  }
  const ProcessImage image(child.command, environment);
  flush_output();

  const pid_t parent = ::getpid();
  sigset_t mask;
  const pid_t pid = fork_with_signals_blocked(mask);
  if (pid == 0) {
    ours.reset();
    state_->become(child, image, theirs.get(), parent, mask);
  }
  if (pid < 0) throw_errno(fmt::format("cannot start rank {}", child.rank));

  theirs.reset();
  const WorkerProcess& worker = state_->workers.emplace_back(
      WorkerProcess{child.rank, state_->world_size, pid, child.own_session, child.owes_result,
                    std::move(ours), state_->settings.stall_warning, state_->settings.timeout});
  if (!child.task.empty()) send_frame(worker.link.get(), child.task, deadline_in(10min));
}

void Supervisor::forward(int signal) {
  state_->only_forwarded.insert(signal);
  state_->handle(signal);
}

void Supervisor::watch(int fd, std::function<bool()> on_readable) {
  state_->watched[fd] = std::move(on_readable);
}

void Supervisor::fail(JobFailure failure) { state_->fail(std::move(failure)); }

JobOutcome Supervisor::wait() {
  State& state = *state_;
  while (true) {
    state.take_signals();
    bool any_running = false;
    for (WorkerProcess& worker : state.workers) {
      if (worker.reap(WNOHANG) && worker.has_failed()) {
        state.note_failure_of(worker);
      }
      any_running = any_running || !worker.status;
    }
    if (!any_running) break;
    state.stop_with_workers();
    state.look_for_stops();
    state.look_for_absentees();
    state.signal_all_if_due(state.terminate_at, SIGTERM);
    state.signal_all_if_due(state.kill_at, SIGKILL);
    state.sleep();
  }
  if (!state.is_ending) state.let_descendants_finish();
  state.take_signals();
  JobOutcome outcome = std::move(state.outcome);
  if (!outcome.failure && state.first_to_fail != nullptr) outcome.failure = state.first_cause();
  for (WorkerProcess& worker : state.workers) {
    outcome.results.push_back(std::move(worker.result));
    outcome.has_joined = outcome.has_joined || worker.admissions > 0;
  }
  return outcome;
}

}  // namespace cohort::detail
