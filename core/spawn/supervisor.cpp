#include "spawn/supervisor.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <list>
#include <set>

#include "cohort/codec.hpp"
#include "net/socket.hpp"
#include "spawn/link.hpp"
#include "spawn/process.hpp"
#include "spawn/signals.hpp"
#include "util/system.hpp"
#include "util/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// Survivors hear of a failure from the control plane. They get this long to unwind by themselves
// before SIGTERM cuts that short.
constexpr auto unwinding_time = 500ms;

// In case another thread of the application takes SIGCHLD with sigwait.
constexpr auto longest_sleep = 200ms;

// Ranks that wait for a stopped one give a fuller account, so they get this head start.
constexpr auto peers_first = 4s;

std::atomic<int> signal_socket = -1;

void note_signal(int signal) {
  const int saved = errno;
  const auto code = static_cast<char>(signal);
  ::send(signal_socket, &code, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

struct Worker {
  int rank;
  pid_t pid;
  bool own_session;
  bool owes_result;
  Fd link;
  std::string input{};
  JobFailure cause{};
  std::optional<std::string> result{};
  std::optional<int> status{};  // As from waitpid, once it has ended.
  bool was_told_to_end = false;
  Seconds stopped_for{0};

  [[nodiscard]] bool is_stopped() const {
    siginfo_t info{};
    return !status && ::waitid(P_PID, pid, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
           info.si_pid != 0;
  }

  [[nodiscard]] bool has_failed() const {
    return status && (*status != 0 || (owes_result && !result));
  }

  [[nodiscard]] int exit_status() const {
    return WIFSIGNALED(*status) ? 128 + WTERMSIG(*status) : std::max(WEXITSTATUS(*status), 1);
  }

  [[nodiscard]] std::string describe_end() const {
    if (WIFSIGNALED(*status)) {
      return fmt::format("rank {} was killed by {}", rank, name_signal(WTERMSIG(*status)));
    }
    return fmt::format("rank {} exited with status {}{}", rank, WEXITSTATUS(*status),
                       *status == 0 ? " before its function returned" : "");
  }

  void send_signal(int signal) const {
    if (status) return;
    // Just after the fork it may not have its session yet.
    if (!own_session || ::kill(-pid, signal) != 0) ::kill(pid, signal);
  }

  void read_link() {
    std::array<char, 65536> chunk;
    ssize_t got = 0;
    while (link && (got = ::recv(link.get(), chunk.data(), chunk.size(), MSG_DONTWAIT)) > 0) {
      input.append(chunk.data(), got);
    }
    if (got == 0 || (errno != EAGAIN && errno != EINTR)) link.reset();
    std::uint32_t size = 0;
    while (input.size() > sizeof size) {
      std::memcpy(&size, input.data(), sizeof size);
      if (input.size() < sizeof size + size) break;
      take_frame(std::string_view(input).substr(sizeof size, size));
      input.erase(0, sizeof size + size);
    }
  }

  void take_frame(std::string_view frame) {
    Decoder in(frame);
    if (in.get<LinkFrame>() == LinkFrame::result) {
      result = frame.substr(1);
    } else {
      const JobFailure told{in.get<int>(), in.get<std::string>()};
      if (cause.message.empty() || told.message.empty()) cause = told;
    }
  }

  // True if it has just ended.
  bool reap(int options) {
    siginfo_t info{};
    if (status) return false;
    const bool lost = ::waitid(P_PID, pid, &info, WEXITED | WNOWAIT | options) != 0;
    if (lost ? errno == EINTR : info.si_pid == 0) return false;
    // While it is a zombie its id cannot be reused, so this reaches only what it left behind.
    if (own_session && !lost) ::kill(-pid, SIGKILL);
    int found = 0;
    ::waitpid(pid, &found, 0);
    status = found;
    read_link();
    return true;
  }
};

}  // namespace

struct Supervisor::State {
  Seconds grace;
  Seconds stop_grace;
  std::pair<Fd, Fd> signals = socket_pair();
  SignalHandlers handlers{};
  std::set<int> only_forwarded{};
  std::list<Worker> workers{};
  std::map<int, std::function<bool()>> watched{};
  const Worker* first_to_fail = nullptr;
  const Worker* stopped_at_failure = nullptr;
  JobOutcome outcome{};
  std::optional<Deadline> terminate_at{};
  std::optional<Deadline> kill_at{};

  Seconds warn_of_stop_after = forever;
  Seconds stop_limit = forever;
  Log log{};
  Deadline last_look = Clock::now();

  void fail(JobFailure failure) {
    if (first_to_fail == nullptr && !outcome.failure) outcome.failure = std::move(failure);
    begin_to_end();
  }

  void note_failure_of(const Worker& worker) {
    if (first_to_fail != nullptr) return;
    first_to_fail = &worker;
    for (const Worker& other : workers) {
      if (other.is_stopped()) stopped_at_failure = &other;
    }
    begin_to_end();
  }

  void look_for_stops() {
    // Time in which this process was stopped along with its workers does not count.
    const Deadline now = Clock::now();
    const Seconds elapsed =
        std::min<Seconds>(now - std::exchange(last_look, now), 2 * longest_sleep);
    const auto is_at_work = [](const Worker& worker) {
      return !worker.status && !worker.result && worker.stopped_for == 0s;
    };
    for (Worker& worker : workers) {
      const Seconds before = worker.stopped_for;
      worker.stopped_for = worker.is_stopped() ? before + elapsed : 0s;
      const auto text = [&](Seconds time) {
        return fmt::format("rank {} has been stopped for {}", worker.rank, name_duration(time));
      };
      if (before < warn_of_stop_after && worker.stopped_for >= warn_of_stop_after &&
          std::none_of(workers.begin(), workers.end(), is_at_work)) {
        log.warning(text(warn_of_stop_after));
      }
      if (worker.stopped_for > stop_limit + peers_first) fail({worker.rank, text(stop_limit)});
    }
  }

  void handle(int signal) {
    if (!SignalHandlers::is_ignored(signal)) handlers.install(signal, note_signal);
  }

  [[noreturn]] void become(const Child& child, const ProcessImage& image, int link, pid_t parent) {
    handlers.restore();
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() != parent) ::_exit(1);
    if (child.own_session) ::setsid();
    if (child.output >= 0) ::dup2(child.output, STDOUT_FILENO);
    if (child.errors >= 0) ::dup2(child.errors, STDERR_FILENO);
    ::pthread_sigmask(SIG_SETMASK, &mask_before_fork, nullptr);
    if (!child.body) {
      ::fcntl(link, F_SETFD, 0);
      for (const int fd : child.keep) ::fcntl(fd, F_SETFD, 0);
      image.exec();
    }
    signals = {};
    for (Worker& worker : workers) worker.link.reset();
    for (const auto& [name, value] : child.environment) ::setenv(name.c_str(), value.c_str(), 1);
    ::setenv(link_variable, SupervisorLink::name_of(link).c_str(), 1);
    ::_exit([&]() noexcept { return child.body(); }());
  }

  void signal_all(int signal) {
    for (Worker& worker : workers) {
      worker.send_signal(signal);
      worker.send_signal(SIGCONT);
      worker.was_told_to_end = worker.was_told_to_end || !worker.status;
    }
  }

  void kill_within(Seconds time) {
    kill_at = std::min(kill_at.value_or(Deadline::max()), deadline_in(time));
  }

  void begin_to_end() {
    if (terminate_at) return;
    terminate_at = deadline_in(std::min<Seconds>(unwinding_time, grace));
    kill_within(*terminate_at - Clock::now() + grace);
  }

  void take_signals() {
    char code = 0;
    while (::recv(signals.first.get(), &code, 1, MSG_DONTWAIT) == 1) {
      if (only_forwarded.contains(code)) {
        for (const Worker& worker : workers) worker.send_signal(code);
      } else if (code != SIGCHLD) {
        if (outcome.signal == 0) outcome.signal = static_cast<unsigned char>(code);
        signal_all(code);
        kill_within(code == SIGTERM ? stop_grace : grace);
      }
    }
  }

  void sleep() {
    std::vector<pollfd> polled{{signals.first.get(), POLLIN, 0}};
    for (const Worker& worker : workers) polled.push_back({worker.link.get(), POLLIN, 0});
    for (const auto& [fd, on_readable] : watched) polled.push_back({fd, POLLIN, 0});
    const Deadline wake =
        std::min({Clock::now() + longest_sleep, terminate_at.value_or(Deadline::max()),
                  kill_at.value_or(Deadline::max())});
    ::poll(polled.data(), polled.size(), milliseconds_until(wake));
    auto entry = polled.begin() + 1;
    for (Worker& worker : workers) {
      if ((entry++)->revents != 0) worker.read_link();
    }
    for (; entry != polled.end(); ++entry) {
      if (entry->revents != 0 && !watched.at(entry->fd)()) watched.erase(entry->fd);
    }
  }

  // The first worker to end badly is often only the first to have heard of the cause.
  [[nodiscard]] JobFailure first_cause() const {
    const Worker* blamed = first_to_fail;
    JobFailure failure = blamed->cause;
    if (failure.message.empty())
      return {blamed->rank, blamed->describe_end(), blamed->exit_status()};
    for (const Worker& worker : workers) {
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

  sigset_t mask_before_fork{};
};

Supervisor::Supervisor(Seconds grace, Seconds stop_grace) : state_(new State{grace, stop_grace}) {
  signal_socket = state_->signals.second.get();
  state_->handlers.install(SIGCHLD, note_signal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) state_->handle(signal);
}

Supervisor::~Supervisor() {
  state_->signal_all(SIGKILL);
  for (Worker& worker : state_->workers) {
    while (!worker.status) worker.reap(0);
  }
  state_->handlers.restore();
  signal_socket = -1;
  // The application's own children may have ended while its handler was away.
  ::kill(::getpid(), SIGCHLD);
}

void Supervisor::start(const Child& child) {
  reserve_descriptors(4 * static_cast<int>(state_->workers.size()));
  auto [ours, theirs] = socket_pair();
  Environment environment;
  if (!child.body) {
    environment = child.environment;
    environment[link_variable] = SupervisorLink::name_of(theirs.get());
    environment.merge(current_environment());
  }
  const ProcessImage image(child.command, environment);
  flush_output();

  // A signal must not find this process's handlers in the child.
  sigset_t all;
  sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &state_->mask_before_fork);
  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid == 0) {
    ours.reset();
    state_->become(child, image, theirs.get(), parent);
  }
  const int error = errno;
  ::pthread_sigmask(SIG_SETMASK, &state_->mask_before_fork, nullptr);
  errno = error;
  if (pid < 0) throw_errno(fmt::format("cannot start rank {}", child.rank));

  theirs.reset();
  const Worker& worker = state_->workers.emplace_back(
      Worker{child.rank, pid, child.own_session, child.owes_result, std::move(ours)});
  if (!child.task.empty()) send_all(worker.link.get(), make_frame(child.task), deadline_in(10min));
}

void Supervisor::forward(int signal) {
  state_->only_forwarded.insert(signal);
  state_->handle(signal);
}

void Supervisor::watch(int fd, std::function<bool()> on_readable) {
  state_->watched[fd] = std::move(on_readable);
}

void Supervisor::limit_stops(Seconds warn_after, Seconds timeout, Log log) {
  state_->warn_of_stop_after = warn_after;
  state_->stop_limit = timeout;
  state_->log = log;
}

void Supervisor::fail(JobFailure failure) { state_->fail(std::move(failure)); }

JobOutcome Supervisor::wait() {
  State& state = *state_;
  while (true) {
    state.take_signals();
    bool any_running = false;
    for (Worker& worker : state.workers) {
      if (worker.reap(WNOHANG) && worker.has_failed()) {
        state.note_failure_of(worker);
      }
      any_running = any_running || !worker.status;
    }
    if (!any_running) break;
    state.look_for_stops();
    if (state.terminate_at && Clock::now() >= *state.terminate_at) {
      state.signal_all(SIGTERM);
      state.terminate_at = Deadline::max();
    }
    if (state.kill_at && Clock::now() >= *state.kill_at) {
      state.signal_all(SIGKILL);
      state.kill_at = Deadline::max();
    }
    state.sleep();
  }
  state.take_signals();
  JobOutcome outcome = std::move(state.outcome);
  if (!outcome.failure && state.first_to_fail != nullptr) outcome.failure = state.first_cause();
  for (Worker& worker : state.workers) outcome.results.push_back(std::move(worker.result));
  return outcome;
}

}  // namespace cohort::detail
