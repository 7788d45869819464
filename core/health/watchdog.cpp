#include "health/watchdog.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "control/report.hpp"
#include "os/forced_exit.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto status_period = 1s;
constexpr auto blocked_after = 300ms;
constexpr std::size_t most_queues_in_status = 20'000;

// How long a call may stay in the backend after a failure, before its cause is printed and before
// the process is ended.
constexpr auto print_after = 600ms;
constexpr auto exit_after = 4s;

// A call that asks for this long a timeout, and more than its scope's, gets no stall warning.
constexpr auto deliberate_wait = 24h;

bool involves(const CallWait& wait, int rank) {
  if (wait.peer >= 0) return wait.peer == rank;
  return wait.members.empty() || std::ranges::count(wait.members, rank) != 0;
}

// If the server does not answer, only one of the other waiting ranks prints the stall warning.
bool prints_warning(const Client& client, const CallWait& wait) {
  const int server = client.server_rank();
  if (wait.peer >= 0 || client.rank() == server) return true;
  if (wait.members.empty()) return client.rank() == deputy_of(server);
  const auto is_earlier = [&](int other) { return other != server && other < client.rank(); };
  return std::ranges::none_of(wait.members, is_earlier);
}

// Once the server has gone, a rank can describe a failure, but cannot tell whose fault it is.
Failure without_server(const Client& client, Failure failure) {
  failure.rank = -1;
  failure.message +=
      fmt::format("; rank {} has left its scope, so cohort cannot tell which rank is at fault",
                  client.server_rank());
  return failure;
}

// The cause that a rank gives for a stall or timeout if the server gives none.
Failure explain_alone(const Client& client, const CallWait& wait, bool timed_out) {
  if (!client.has_server_left()) return blame_silent_server(client, wait, timed_out);
  return without_server(client, Failure::delay(-1, name_delay(wait, timed_out)));
}

}  // namespace

Failure blame_silent_server(const Client& client, const CallWait& wait, bool timed_out) {
  return Failure::delay(client.server_rank(),
                        fmt::format("{}: rank {} is not responding (stopped or cut off)",
                                    name_delay(wait, timed_out), client.server_rank()));
}

void Watchdog::start(Fd connection, int rank, int server_rank) {
  supervisor_ = SupervisorLink::find();
  supervisor_.clear_cause();  // An earlier scope's failure is no longer this process's cause.
  last_tick_ = activity.clock.now();
  client_.start(std::move(connection), rank, server_rank, settings_.node_timeout, settings_.log,
                *this);
}

Registration Watchdog::watch(const Recorder& recorder) {
  if (!client_.has_started()) return nullptr;
  const std::lock_guard lock(mutex_);
  watches_[&recorder];
  return {this, [this, key = &recorder](void* /*watchdog*/) {
            const std::lock_guard again(mutex_);
            watches_.erase(key);
          }};
}

void Watchdog::fail(const Failure& failure) {
  if (!client_.has_started()) failure.raise();
  report(failure);
  failure_.raise();
}

void Watchdog::report(const Failure& failure) {
  if (!client_.has_started()) return;
  send_status();
  client_.send_fatal(Failed{failure}, failure);
  // The caller's own exception is news enough if another rank merely threw or left first. A
  // mismatch or a timeout that came first must still be shown.
  const Failure::Kind first = client_.await_failure().kind;
  if (first == Failure::Kind::peer || first == Failure::Kind::left_early) failure_.mark_told();
}

void Watchdog::report_own_fault(const std::string& fault) noexcept {
  const FailureLatch::CaughtInternally caught;
  const std::string message = fmt::format("rank {} {}", client_.rank(), fault);
  client_.has_started() ? report({Failure::Kind::peer, client_.rank(), message})
                        : print_line(message);
}

void Watchdog::fail_call(const Recorder& recorder, Inquiry::Reason reason,
                         const std::string& text) {
  report_call(recorder, reason, text);
  client_.await_failure();
  failure_.raise();
}

void Watchdog::report_call(const Recorder& recorder, Inquiry::Reason reason,
                           const std::string& text) {
  const CallWait wait = recorder.wait_in(recorder.entered(), 0s);
  Failure fallback =
      reason == Inquiry::Reason::mismatch
          ? Failure{Failure::Kind::mismatch, -1, name_wait(wait) + " differs between ranks"}
          : Failure::in_backend(client_.rank(), name_wait(wait) + " failed: " + text);
  if (!client_.has_started()) fallback.raise();
  if (client_.has_server_left()) fallback = without_server(client_, std::move(fallback));
  send_status();
  client_.send_fatal(Inquiry{reason, 0, wait, text}, fallback);
}

void Watchdog::wait_while_unwinding(const std::function<bool()>& done) {
  if (!client_.has_started() || failure_.is_set()) return;
  ++activity.unwinding;
  while (!done() && !failure_.is_set()) std::this_thread::sleep_for(200us);
  --activity.unwinding;
  if (failure_.is_set() && failure_.get().kind == Failure::Kind::peer &&
      failure_.get().rank == client_.rank()) {
    was_blamed_while_unwinding_ = true;
  }
}

bool Watchdog::has_call_in_progress() {
  const std::lock_guard lock(mutex_);
  // A Coordinator's round counts only if a thread waits for it, since closing the scope finishes
  // it.
  return !activity.waiting_threads().empty() ||
         std::any_of(watches_.begin(), watches_.end(), [](const auto& entry) {
           return entry.first->is_primary() && !entry.first->is_coordinator() &&
                  entry.first->in_progress() != 0;
         });
}

void Watchdog::polled(std::uint64_t poll) {
  const std::lock_guard lock(mutex_);
  send_status(poll);
}

std::set<pid_t> Watchdog::blocked_threads() const {
  std::set<pid_t> threads = activity.waiting_threads();
  for (const auto& [recorder, watch] : watches_) {
    if (recorder->is_coordinator() || recorder->in_progress() == 0) continue;
    if (const pid_t caller = recorder->caller(); caller != 0) threads.insert(caller);
  }
  return threads;
}

void Watchdog::update_blocked_time(Seconds elapsed) {
  const bool is_waiting =
      !activity.is_working() && (activity.callbacks != 0 || !blocked_threads().empty());
  std::uint64_t progress = activity.work_done();
  for (const auto& [recorder, watch] : watches_) {
    if (recorder->is_coordinator()) continue;
    progress += (2 * recorder->entered()) - (recorder->in_progress() != 0 ? 1 : 0);
  }
  const bool has_moved = std::exchange(progress_, progress) != progress;
  blocked_for_ = is_waiting && !has_moved ? blocked_for_ + elapsed : 0s;
}

// With more queues than a message can list, a deadlock is left to the timeout.
bool Watchdog::is_blocked() const {
  return blocked_for_ >= blocked_after && watches_.size() <= most_queues_in_status;
}

Blocked Watchdog::describe_blocked(bool in_full) {
  update_blocked_time(0s);
  if (!is_blocked()) return {};
  Blocked blocked{.seconds = blocked_for_.count(), .progress = progress_};
  if (!in_full) return blocked;
  const std::set<pid_t> waiting = blocked_threads();
  const ThreadSurvey threads = survey_threads(waiting);
  // Only a callback is pending, and the application has gone on with other work.
  if (waiting.empty() && threads.free != 0) {
    blocked_for_ = 0s;
    return {};
  }
  blocked.wakeups = threads.stamp;
  blocked.free_threads = threads.free;
  blocked.unwinding = activity.unwinding != 0;
  for (const auto& [recorder, watch] : watches_) {
    if (!recorder->is_primary()) continue;
    const CallWait& identity = recorder->identity();
    blocked.counts.push_back({identity.group, identity.kind, identity.peer, recorder->entered()});
    if (auto named = recorder->coordinator_wait())
      blocked.coordinators.push_back(std::move(*named));
  }
  return blocked;
}

void Watchdog::send_status(std::uint64_t poll) {
  Status status{.poll = poll, .blocked = describe_blocked(poll != 0)};
  for (auto& [recorder, watch] : watches_) {
    const std::uint64_t waiting = recorder->in_progress();
    const CallWait& identity = recorder->identity();
    if (!recorder->is_primary()) {
      watch.reported = recorder->entered();
    } else if (identity.kind == CallKind::collective &&
               (recorder->entered() != watch.reported || waiting != 0 ||
                recorder->has_mismatch())) {
      History history{identity.group, recorder->history()};
      if (!history.calls.empty()) {
        watch.reported = history.calls.back().number;
        status.changed.push_back(std::move(history));
      }
    }
    if (waiting != 0) {
      status.waits.push_back(recorder->wait_in(waiting, waiting == watch.call ? watch.waited : 0s));
    }
  }
  const bool had_waits = std::exchange(waits_announced_, !status.waits.empty());
  const bool was_blocked = std::exchange(blocked_announced_, is_blocked());
  if (poll == 0 && status.changed.empty() && !had_waits && !waits_announced_ &&
      was_blocked == blocked_announced_) {
    return;
  }
  last_status_ = Clock::now();
  client_.send(status);
}

void Watchdog::tick() {
  if (supervisor_.is_orphaned()) force_exit("its supervisor has gone", ExitBy::sigkill);
  if (const auto failure = supervisor_.receive_failure())
    client_.send_fatal(Failed{*failure}, *failure);

  // Time in which this whole process was stopped is not time spent waiting.
  const Deadline running = activity.clock.now();
  const Seconds elapsed = running - std::exchange(last_tick_, running);
  const Deadline now = Clock::now();

  const std::lock_guard lock(mutex_);
  update_blocked_time(elapsed);
  bool has_news = is_blocked() != blocked_announced_;
  bool is_unchanged = true;
  const bool is_awaiting = activity.callbacks != 0 || !activity.waiting_threads().empty();
  for (auto& [recorder, watch] : watches_) {
    const std::uint64_t call = recorder->in_progress();
    if (call != watch.call) {
      is_unchanged = false;
      client_.forget(watch.stall_request);
      watch = {watch.reported, call};
      continue;
    }
    is_unchanged = is_unchanged && recorder->entered() == watch.reported;
    if (call == 0) continue;
    const bool is_timed = is_awaiting || !recorder->is_timed_by_waits() || recorder->caller() != 0;
    watch.waited = is_timed ? watch.waited + elapsed : 0s;
    has_news = !std::exchange(watch.announced, true) || has_news;
    if (failure_.is_set()) {
      exit_if_stuck(*recorder, watch, elapsed);
    } else {
      warn_of_stall(*recorder, watch);
      enforce_timeout(*recorder, watch);
    }
  }
  if (!failure_.is_set() && (has_news || (!is_unchanged && now > last_status_ + status_period)))
    send_status(0);
}

void Watchdog::enforce_timeout(const Recorder& recorder, Watch& watch) {
  const bool needs_departed_server_rank =
      client_.has_server_left() && involves(recorder.identity(), client_.server_rank());
  if (watch.timed_out || (watch.waited < recorder.timeout() && !needs_departed_server_rank)) return;
  watch.timed_out = true;
  const CallWait wait = recorder.wait_in(watch.call, recorder.timeout());
  Failure fallback = explain_alone(client_, wait, true);
  if (needs_departed_server_rank) {
    fallback = {Failure::Kind::left_early, client_.server_rank(),
                fmt::format("rank {} left its scope early, so {} can never finish",
                            client_.server_rank(), name_wait(wait))};
  }
  client_.send_fatal(Inquiry{Inquiry::Reason::timeout, 0, wait}, fallback);
}

void Watchdog::warn_of_stall(const Recorder& recorder, Watch& watch) {
  const Seconds timeout = recorder.timeout();
  const Seconds after = recorder.stall_warning(settings_.stall_warning);
  const bool expects_to_wait = timeout >= deliberate_wait && timeout > settings_.timeout;
  if (expects_to_wait || watch.timed_out || watch.waited < after) return;
  if (!std::exchange(watch.warned, true)) {
    watch.stall_request = client_.new_request();
    client_.send(
        Inquiry{Inquiry::Reason::stall, watch.stall_request, recorder.wait_in(watch.call, after)});
  } else if (watch.stall_request != 0 && watch.waited > after + server_answer_timeout) {
    if (!client_.await_reply(watch.stall_request, {}) &&
        prints_warning(client_, recorder.identity())) {
      settings_.log.warning(
          explain_alone(client_, recorder.wait_in(watch.call, watch.waited), false).message);
    }
    client_.forget(std::exchange(watch.stall_request, 0));
  }
}

void Watchdog::exit_if_stuck(const Recorder& recorder, Watch& watch, Seconds elapsed) {
  watch.since_failure += elapsed;
  if (watch.since_failure >= print_after && !std::exchange(watch.printed_as_stuck, true)) {
    print_line(
        fmt::format("{}\n  the backend has not returned from {}; if it cannot, this process "
                    "will be ended",
                    failure_.get().message, name_wait(recorder.wait_in(watch.call, 0s))));
  }
  if (watch.since_failure >= exit_after) force_exit(failure_.get().message);
}

void Watchdog::failed(const Failure& failure, bool must_print) {
  if (survives && survives(failure)) return;
  supervisor_.send_cause(failure);
  if (must_print && !supervisor_) print_line(failure.message);
}

}  // namespace cohort::detail
