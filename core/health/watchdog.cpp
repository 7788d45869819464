#include "health/watchdog.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "control/report.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto status_period = 1s;
constexpr auto blocked_after = 300ms;
constexpr std::size_t most_positions = 20'000;

// How long a call may stay in the backend after a failure, before its cause is printed and before
// the process is ended.
constexpr auto diagnose_after = 600ms;
constexpr auto end_after = 4s;

// A call that asks for this long a deadline, and more than its scope's, expects to wait.
constexpr auto patient_call = 24h;

bool involves_rank_0(const Wait& wait) {
  if (wait.peer >= 0) return wait.peer == 0;
  return wait.members.empty() || std::count(wait.members.begin(), wait.members.end(), 0) != 0;
}

// With the server gone quiet, one of the waiting ranks speaks for all.
bool speaks_for(const Wait& wait, int rank) {
  if (wait.peer >= 0) return true;
  if (wait.members.empty()) return rank <= 1;
  const auto is_earlier = [&](int other) { return other != 0 && other < rank; };
  return std::none_of(wait.members.begin(), wait.members.end(), is_earlier);
}

std::string name_delay(const Wait& wait, bool timed_out) {
  return fmt::format("{} {} {}", name_wait(wait),
                     timed_out ? "timed out after" : "is stalled after",
                     name_duration(Seconds(wait.seconds)));
}

// The verdict of a rank that will get no answer about this wait.
Failure own_verdict(const Client& client, const Wait& wait, bool timed_out) {
  if (!client.is_retired()) return silent_server(wait, timed_out);
  return without_server({Failure::Kind::timeout, -1, name_delay(wait, timed_out)});
}

}  // namespace

Failure silent_server(const Wait& wait, bool timed_out) {
  return {Failure::Kind::timeout, 0,
          name_delay(wait, timed_out) + ": rank 0 is not responding (stopped or cut off)"};
}

Failure without_server(Failure failure) {
  failure.rank = -1;
  failure.message += "; rank 0 has left its scope, so cohort cannot tell which rank is at fault";
  return failure;
}

Watchdog::Watchdog(Client& client, const Settings& settings, int rank, SupervisorLink link,
                   const Activity& activity)
    : client_(client), settings_(settings), rank_(rank), link_(link), activity_(activity) {}

Watchdog::Ticket Watchdog::watch(const Recorder& recorder) {
  const std::lock_guard lock(mutex_);
  watches_[&recorder];
  return {this, [this, key = &recorder](void* /*watchdog*/) {
            const std::lock_guard again(mutex_);
            watches_.erase(key);
          }};
}

Watchdog::Ticket Watchdog::on_failure(std::function<void()> abort) {
  const std::lock_guard lock(mutex_);
  if (failure_) abort();
  aborts_[++last_abort_] = std::move(abort);
  return {this, [this, key = last_abort_](void* /*watchdog*/) {
            const std::lock_guard again(mutex_);
            aborts_.erase(key);
          }};
}

bool Watchdog::has_call_in_progress() {
  const std::lock_guard lock(mutex_);
  // A coordinator's round counts only if a thread waits for it. Otherwise it can be finished.
  return !activity_.waiting_threads().empty() ||
         std::any_of(watches_.begin(), watches_.end(), [](const auto& entry) {
           return entry.first->role() == Recorder::Role::channel && !entry.first->is_idling() &&
                  entry.first->in_progress() != 0;
         });
}

void Watchdog::send_status() { polled(0); }

void Watchdog::polled(std::uint64_t poll) {
  const std::lock_guard lock(mutex_);
  send_status(poll);
}

std::set<pid_t> Watchdog::blocked_threads() const {
  std::set<pid_t> threads = activity_.waiting_threads();
  for (const auto& [recorder, watch] : watches_) {
    if (recorder->is_idling() || recorder->in_progress() == 0) continue;
    if (const pid_t caller = recorder->caller(); caller != 0) threads.insert(caller);
  }
  return threads;
}

void Watchdog::update_blocked_time(Seconds elapsed) {
  const bool is_waiting = !activity_.is_working() && !blocked_threads().empty();
  std::uint64_t progress = activity_.work_done();
  for (const auto& [recorder, watch] : watches_) {
    if (recorder->is_idling()) continue;
    progress += (2 * recorder->entered()) - (recorder->in_progress() != 0 ? 1 : 0);
  }
  const bool has_moved = std::exchange(progress_, progress) != progress;
  blocked_for_ = is_waiting && !has_moved ? blocked_for_ + elapsed : 0s;
}

// With more queues than a message can list, a deadlock is left to the timeout.
bool Watchdog::is_blocked() const {
  return blocked_for_ >= blocked_after && watches_.size() <= most_positions;
}

Blocked Watchdog::describe_blocked(bool in_full) {
  update_blocked_time(0s);
  if (!is_blocked()) return {};
  Blocked blocked{.seconds = blocked_for_.count(), .progress = progress_};
  if (!in_full) return blocked;
  const ThreadSurvey threads = survey_threads(blocked_threads());
  blocked.sleeps = threads.stamp;
  blocked.free_threads = threads.free;
  blocked.unwinding = activity_.unwinding != 0;
  for (const auto& [recorder, watch] : watches_) {
    if (recorder->role() != Recorder::Role::channel) continue;
    const Wait& identity = recorder->identity();
    blocked.positions.push_back(
        {identity.group, identity.kind, identity.peer, recorder->entered()});
    if (auto named = recorder->named_wait()) blocked.named.push_back(std::move(*named));
  }
  return blocked;
}

void Watchdog::send_status(std::uint64_t poll) {
  Status status{.poll = poll, .blocked = describe_blocked(poll != 0)};
  for (auto& [recorder, watch] : watches_) {
    const std::uint64_t waiting = recorder->in_progress();
    const Wait& identity = recorder->identity();
    if (recorder->role() == Recorder::Role::backlog) {
      watch.reported = recorder->entered();
    } else if (identity.kind == Wait::Kind::collective &&
               (recorder->entered() != watch.reported || waiting != 0 || recorder->has_pin())) {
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
  client_.send(std::move(status));
}

void Watchdog::tick() {
  if (link_.is_orphaned()) ::kill(::getpid(), SIGKILL);
  if (const auto failure = link_.receive_failure()) client_.send_fatal(Failed{*failure}, *failure);

  // Time in which this whole process was stopped is not time spent waiting.
  const Deadline running = activity_.clock.now();
  const Seconds elapsed = running - std::exchange(last_tick_, running);
  const Deadline now = Clock::now();

  const std::lock_guard lock(mutex_);
  update_blocked_time(elapsed);
  bool has_news = is_blocked() != blocked_announced_;
  bool is_quiet = true;
  for (auto& [recorder, watch] : watches_) {
    const std::uint64_t call = recorder->in_progress();
    if (call != watch.call) {
      is_quiet = false;
      client_.forget(watch.stall_request);
      watch = {watch.reported, call};
      continue;
    }
    is_quiet = is_quiet && recorder->entered() == watch.reported;
    if (call == 0) continue;
    watch.waited += elapsed;
    has_news = !std::exchange(watch.announced, true) || has_news;
    if (failure_) {
      end_if_stuck(*recorder, watch, elapsed);
    } else {
      warn_of_stall(*recorder, watch);
      enforce_deadline(*recorder, watch);
    }
  }
  if (!failure_ && (has_news || (!is_quiet && now > last_status_ + status_period))) send_status(0);
}

void Watchdog::enforce_deadline(const Recorder& recorder, Watch& watch) {
  const bool abandoned = client_.is_retired() && involves_rank_0(recorder.identity());
  if (watch.timed_out || (watch.waited < recorder.timeout() && !abandoned)) return;
  watch.timed_out = true;
  const Wait wait = recorder.wait_in(watch.call, recorder.timeout());
  Failure fallback = own_verdict(client_, wait, true);
  if (abandoned) {
    fallback = {
        Failure::Kind::peer, 0,
        fmt::format("rank 0 left its scope early, so {} can never finish", name_wait(wait))};
  }
  client_.send_fatal(Inquiry{Inquiry::Reason::timeout, 0, wait}, fallback);
}

void Watchdog::warn_of_stall(const Recorder& recorder, Watch& watch) {
  const Seconds timeout = recorder.timeout();
  const Seconds after = recorder.stall_warning(settings_.stall_warning);
  const bool patient = timeout >= patient_call && timeout > settings_.timeout;
  if (patient || watch.timed_out || watch.waited < after) return;
  if (!std::exchange(watch.warned, true)) {
    watch.stall_request = client_.new_request();
    client_.send(
        Inquiry{Inquiry::Reason::stall, watch.stall_request, recorder.wait_in(watch.call, after)});
  } else if (watch.stall_request != 0 && watch.waited > after + server_patience) {
    if (!client_.await_reply(watch.stall_request, {}) && speaks_for(recorder.identity(), rank_)) {
      settings_.log.warning(
          own_verdict(client_, recorder.wait_in(watch.call, watch.waited), false).message);
    }
    client_.forget(std::exchange(watch.stall_request, 0));
  }
}

void Watchdog::end_if_stuck(const Recorder& recorder, Watch& watch, Seconds elapsed) {
  watch.since_failure += elapsed;
  if (watch.since_failure >= diagnose_after && !std::exchange(watch.diagnosed, true)) {
    print_line(
        fmt::format("{}\n  the backend has not returned from {}; if it cannot, this process "
                    "will be ended",
                    failure_->message, name_wait(recorder.wait_in(watch.call, 0s))));
  }
  if (watch.since_failure >= end_after) ::_exit(1);
}

void Watchdog::failed(const Failure& failure, bool speaks) {
  link_.send_cause(failure);
  if (speaks && !link_) print_line(failure.message);
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  for (const auto& [key, abort] : aborts_) abort();
}

}  // namespace cohort::detail
