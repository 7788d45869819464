#include "check/faults.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <span>
#include <thread>

#include "check/abort_promise.hpp"
#include "check/device_memory.hpp"
#include "check/shared.hpp"
#include "cohort/cohort.hpp"
#include "os/deadline.hpp"
#include "os/process.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

namespace cohort::check {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t most_spawned_ranks = 1024;
// Too many for the eager round to carry.
constexpr std::size_t elements_in_call = 20001;
constexpr Seconds timeout_for_absence = 100ms;
// Lets the others get from the start of their call into the backend.
constexpr auto time_before_death = 30ms;
constexpr Seconds time_to_hear_of_death = 10s;

// How far a rank has come, in order.
enum class Stage : std::uint8_t { starting, in_call, in_device_work, leaving, done };

constexpr std::array stage_names{"before the fault", "in the call", "waiting for its stream",
                                 "leaving its scope"};

struct RankProgress {
  std::atomic<pid_t> pid;
  std::atomic<Stage> stage;
  std::atomic<bool> was_ended_by_core;
  std::atomic<bool> has_hung;
};

struct Progress {
  std::array<RankProgress, most_spawned_ranks> ranks;
  std::atomic<int> rank_count;
  std::atomic<detail::Deadline> time_of_death;
  std::atomic<AbortPromise> promise;
  Note wrong;
};

// For the forced-exit handler, which takes no context.
std::atomic<RankProgress*> own_progress = nullptr;

void wait_until_all_reach(std::span<const RankProgress> ranks, Stage stage) {
  for (const RankProgress& rank : ranks) {
    while (rank.stage < stage &&
           (rank.pid == 0 || detail::state_of(rank.pid) != detail::ProcessState::ended)) {
      std::this_thread::sleep_for(1ms);
    }
  }
}

// From here on the rank ends only by itself, by core or at the limit, so that the three differ.
void watch_this_rank(RankProgress& mine, Seconds limit) {
  mine.pid = ::getpid();
  own_progress = &mine;
  std::signal(SIGTERM, SIG_IGN);
  set_forced_exit_handler(
      [](const char* /*cause*/) { own_progress.load()->was_ended_by_core = true; });
  std::thread([&mine, limit] {
    std::this_thread::sleep_for(limit);
    mine.has_hung = true;
    ::kill(::getpid(), SIGKILL);
  }).detach();
}

// Returns what is wrong with the way in which the call ends, or nothing.
std::string wait_in_call(Fault fault, Buffer data, CallOptions options, const Progress& progress) {
  const int culprit = get_world_size() - 1;
  if (fault == Fault::absence) options.timeout = timeout_for_absence;
  try {
    Work work = all_reduce_async(data, Op::sum, options);
    // This leaves the stream stuck until the backend ends its work on the device.
    if (data.device() != Device{}) work.order_stream(options.stream);
    work.wait();
    return fmt::format("all_reduce returned without rank {}", culprit);
  } catch (const Error& error) {
    const std::string text = detail::text_of(std::current_exception());
    if (fault == Fault::absence) {
      const bool timed_out = dynamic_cast<const TimeoutError*>(&error) != nullptr;
      return timed_out ? "" : "the error is no TimeoutError: " + text;
    }
    if (dynamic_cast<const PeerError*>(&error) == nullptr || error.rank() != culprit) {
      return fmt::format("the error is no PeerError about rank {}: {}", culprit, text);
    }
    const Seconds delay = detail::Clock::now() - progress.time_of_death.load();
    if (delay <= time_to_hear_of_death) return {};
    return "the error came only after " + detail::name_duration(delay);
  }
}

// Stays in the job until the others are through, so that no closed connection does abort's work.
void be_at_fault(Fault fault, Progress& progress) {
  if (fault == Fault::death) {
    std::this_thread::sleep_for(time_before_death);
    progress.time_of_death = detail::Clock::now();
    ::kill(::getpid(), SIGKILL);
  }
  wait_until_all_reach(std::span(progress.ranks).first(get_rank()), Stage::leaving);
}

[[noreturn]] void meet_fault(Fault fault, bool on_device, Seconds limit, Progress& progress) {
  const int rank = get_rank();
  const auto everyone = std::span(progress.ranks).first(get_world_size());
  RankProgress& mine = everyone[rank];
  watch_this_rank(mine, limit);
  progress.rank_count = get_world_size();
  progress.promise = abort_promise_of(backend());

  const auto memory = on_device ? make_device_memory() : std::make_unique<Memory>();
  const auto block = memory->block(elements_in_call * sizeof(float));
  std::memset(block->host(), 0, block->size());
  block->upload();
  const Buffer data(block->data(), elements_in_call, DataType::float32, block->device());
  const CallOptions options{.stream = memory->stream()};
  // A first call may connect the ranks, which is not the wait that is meant here.
  all_reduce_async(data, Op::sum, options).wait();
  mine.stage = Stage::in_call;
  wait_until_all_reach(everyone, Stage::in_call);

  if (&mine == &everyone.back()) {
    be_at_fault(fault, progress);
  } else {
    const std::string wrong = wait_in_call(fault, data, options, progress);
    if (!wrong.empty()) progress.wrong.set(fmt::format("on rank {}, {}", rank, wrong));
    mine.stage = Stage::in_device_work;
    try {
      block->download();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): work that has failed has ended too.
    }
  }
  mine.stage = Stage::leaving;
  try {
    finalize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the last rank hears of it only here.
  }
  mine.stage = Stage::done;
  // A backend's own launcher may end all ranks as soon as one exits.
  wait_until_all_reach(everyone, Stage::done);
  ::_exit(1);
}

const char* excuse_for(AbortPromise promise) {
  if (promise == AbortPromise::none) return "the backend has no abort";
  if (promise == AbortPromise::whole_jobs) return "the backend can end only whole jobs";
  return "the backend, built for release 1.0, may have no abort";
}

// `end` is the supervisor's account of the job.
FaultVerdict judge(Fault fault, const Progress& progress, const std::string& end) {
  if (const std::string wrong = progress.wrong.get(); !wrong.empty()) return {true, wrong};
  if (progress.rank_count == 0) return {true, end};
  const AbortPromise promise = progress.promise;
  FaultVerdict verdict{false, "passed"};
  const int living = progress.rank_count - (fault == Fault::death ? 1 : 0);
  for (int number = 0; number < living; ++number) {
    const RankProgress& rank = progress.ranks.at(number);
    const Stage stage = rank.stage;
    if (stage == Stage::done) continue;
    const char* where = stage_names.at(static_cast<std::size_t>(stage));
    if (rank.has_hung) return {true, fmt::format("rank {} hung {}", number, where)};
    if (stage == Stage::starting) return {true, end};
    if (!rank.was_ended_by_core) {
      if (promise != AbortPromise::whole_jobs)
        return {true, fmt::format("rank {} crashed or exited {}", number, where)};
      verdict.text = "the backend ended the whole job";
    } else if (promise == AbortPromise::ends_calls) {
      return {true, fmt::format("abort left rank {} {}, so core ended the process", number, where)};
    } else {
      verdict.text = fmt::format("core ended the process; {}", excuse_for(promise));
    }
  }
  return verdict;
}

}  // namespace

FaultVerdict check_fault(Fault fault, const std::string& backend, Options options, bool on_device) {
  const auto progress = share_with_forks<Progress>();
  const detail::Settings settings =
      detail::resolve_settings(options, detail::current_environment());
  // Core itself takes 4 s to end a process whose call does not return.
  const Seconds limit = settings.timeout + settings.abort_timeout + 6s;
  // The supervisor would otherwise kill the survivors before they have shown what they do.
  options.settings["grace"] = fmt::format("{:.0f}", std::min(limit + 5s, detail::forever).count());
  std::string end;
  try {
    spawn(
        backend, [&](int /*local_rank*/) { meet_fault(fault, on_device, limit, *progress); },
        options);
  } catch (const SpawnError&) {
    end = detail::text_of(std::current_exception());
  }
  return judge(fault, *progress, end);
}

}  // namespace cohort::check
