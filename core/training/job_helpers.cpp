#include "training/job_helpers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

#include "group/access.hpp"
#include "os/text.hpp"
#include "training/negotiator.hpp"

namespace cohort::detail {
namespace {

std::optional<double> number_in(const Environment& environment, const std::string& variable) {
  const auto text = lookup(environment, variable);
  if (!text) return std::nullopt;
  double value = 0;
  const char* const end = text->data() + text->size();
  const auto [stop, error] = std::from_chars(text->data(), end, value);
  if (error != std::errc() || stop != end || !(value >= 0 && value < 1e18)) {
    throw Error(fmt::format("{} must be a number from 0 up, not {}", variable, quote(*text)));
  }
  return value;
}

}  // namespace

TrainingSettings training_settings(const Communicator& comm) {
  const Job& job = Access::group(comm).job();
  TrainingSettings settings{job.backend.has(COHORT_NEGOTIATED), std::nullopt,
                            job.settings.stall_warning, job.settings.timeout, job.settings.log};
  if (!settings.negotiated) return settings;

  const Environment environment = current_environment();
  if (const auto bytes = number_in(environment, "HOROVOD_FUSION_THRESHOLD")) {
    settings.fusion_bytes = static_cast<std::size_t>(*bytes);
  }
  if (const auto seconds = number_in(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS")) {
    settings.stall_warning = Seconds(*seconds);
  }
  if (const auto seconds = number_in(environment, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS");
      seconds > 0) {
    settings.timeout = Seconds(*seconds);
  }
  if (number_in(environment, "HOROVOD_STALL_CHECK_DISABLE") > 0) settings.stall_warning = forever;
  return settings;
}

void require_real_world(const Communicator& comm) {
  // Inside a scope this would only throw a failure, which is the next operation's to tell.
  if (const Job& job = Access::group(comm).job(); !job.failure.is_set()) job.check();
}

void advise_join_if_left_early(const FailureLatch& failure) {
  if (!failure.is_set() || failure.get().kind != Failure::Kind::left_early) return;
  throw PeerError(
      failure.get().message + "\n  if the ranks' data is uneven, end each rank's loop with join()",
      failure.get().rank);
}

Communicator private_group(const Communicator& comm, const std::string& owner,
                           const CallOptions& options) {
  Communicator group = comm.split(0, comm.get_rank(), options).value();
  const std::string parent = Access::group(comm).name().get();
  Access::group(group).name().set(parent.empty() ? owner : parent + '/' + owner);
  return group;
}

std::exception_ptr fail_job(Job& job, const std::exception_ptr& error) noexcept {
  Failure failure{Failure::Kind::other, -1, text_of(error)};
  const auto take = [&](Failure::Kind kind, const Error& cause) {
    failure.kind = kind;
    failure.rank = cause.rank();
  };
  try {
    std::rethrow_exception(error);
  } catch (const MismatchError& cause) {
    take(Failure::Kind::mismatch, cause);
  } catch (const RankLeftEarly& cause) {
    take(Failure::Kind::left_early, cause);
  } catch (const TimeoutError& cause) {
    take(Failure::Kind::timeout, cause);
  } catch (...) {
    failure.rank = job.placement.rank;
  }
  try {
    if (!job.failure.is_set()) job.watchdog.report(failure);
    advise_join_if_left_early(job.failure);
    job.check();
    failure.raise();  // Outside a scope, the job keeps no failure.
  } catch (...) {
    return std::current_exception();
  }
}

bool same_everywhere(const Communicator& comm, std::uint64_t value, const CallOptions& options) {
  std::array extremes{value, ~value};
  comm.all_reduce(extremes, Op::max, options);
  return extremes[0] == ~extremes[1];
}

void require_agreement(const Communicator& comm, std::string_view caller,
                       const std::vector<std::string>& items, const CallOptions& options) {
  if (same_everywhere(comm, stable_hash(encode(items)), options)) return;

  const auto all = comm.all_gather_value(items, options);
  const auto other = std::ranges::find_if(all, [&](const auto& list) { return list != all[0]; });
  if (other == all.end()) throw Error(fmt::format("another rank is not in {}", caller));
  const int rank = comm.to_world_rank(static_cast<int>(other - all.begin()));
  const auto [ours, theirs] = std::ranges::mismatch(all[0], *other);
  const std::string message =
      fmt::format("{} differs between ranks: rank {} has {}, but rank {} has {}", caller,
                  comm.to_world_rank(0), ours != all[0].end() ? *ours : "nothing more", rank,
                  theirs != other->end() ? *theirs : "nothing more");
  Access::group(comm).job().watchdog.fail({Failure::Kind::mismatch, rank, message});
}

}  // namespace cohort::detail
