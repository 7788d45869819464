#include "spawn/elastic_policy.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

using Standing = LinkElastic::Standing;

bool is_member(Standing standing) {
  return standing == Standing::member || standing == Standing::done ||
         standing == Standing::short_of_ranks;
}

// As when a machine is preempted or out of memory, and unlike a crash. A wrapper script passes
// the signal on in its status.
bool was_killed_from_outside(const WorkerProcess& ended) {
  const int status = ended.status.value();
  if (!WIFSIGNALED(status) && !ended.is_wrapper()) return false;
  return ended.exit_status() == 128 + SIGKILL || ended.exit_status() == 128 + SIGTERM;
}

}  // namespace

ElasticPolicy::ElasticPolicy(const Settings& settings, const NodePlan& plan)
    : launch_(plan.elastic),
      is_whole_job_(plan.nnodes == 1 && !plan.elastic.door),
      grace_(settings.grace),
      is_elastic_(settings.min_ranks.has_value()),
      has_started_(plan.elastic.is_newcomer),
      allowed_(settings.replace_ranks) {}

void ElasticPolicy::update(const Workers& workers) {
  for (const WorkerProcess& worker : workers) {
    if (!worker.has_reported_standing) continue;
    const LinkElastic& report = worker.elastic;
    is_elastic_ = true;
    allowed_ = report.replace_ranks;
    has_started_ = has_started_ || report.standing != Standing::starting;
    is_short_of_ranks_ = is_short_of_ranks_ || report.standing == Standing::short_of_ranks;
    is_done_ = is_done_ || is_short_of_ranks_ || worker.has_ended_a_run;
    if (!is_member(report.standing) || report.generation < generation_) continue;
    generation_ = report.generation;
    size_ = report.size;
    contacts_ = report.contacts;
  }
}

ElasticPolicy::End ElasticPolicy::judge(const WorkerProcess& ended) const {
  if (!is_elastic_) return End::ordinary;
  const auto loss_if = [](bool is_loss) { return is_loss ? End::loss : End::ordinary; };
  switch (ended.elastic.standing) {
    case Standing::starting:
      // The job cannot be founded without this rank.
      return loss_if(was_killed_from_outside(ended) && (has_started_ || used_ < allowed_));
    case Standing::newcomer:
      return ended.kill_reason == "" || ended.status == 0 ? End::quiet : End::loss;
    case Standing::member:
      return loss_if(ended.cause.message.empty());
    case Standing::dropped:
      return End::loss;
    case Standing::left:
      return End::quiet;
    default:
      return loss_if(was_killed_from_outside(ended) && ended.cause.message.empty());
  }
}

bool ElasticPolicy::can_admit(const Workers& workers) const {
  const auto holds_state = [](const WorkerProcess& worker) {
    const Standing standing = worker.elastic.standing;
    return !worker.status && (is_member(standing) || standing == Standing::starting);
  };
  return !is_done_ &&
         (!is_whole_job_ || !has_started_ || std::ranges::any_of(workers, holds_state));
}

std::optional<ElasticLaunch> ElasticPolicy::replace(const WorkerProcess& ended,
                                                    const Workers& workers) {
  // A newcomer that gives a reason would give it again.
  const bool has_refused =
      ended.elastic.standing == Standing::newcomer && !ended.cause.message.empty();
  if (used_ >= allowed_ || has_refused || !can_admit(workers)) return std::nullopt;
  ElasticLaunch launch = launch_;
  launch.is_newcomer = has_started_;
  launch.replacements = ++used_;
  launch.contacts = contacts_;
  return launch;
}

std::optional<std::string> ElasticPolicy::reason_to_kill(const WorkerProcess& worker,
                                                         const Workers& workers) const {
  const Standing standing = worker.elastic.standing;
  if (!is_elastic_ || !has_started_) return std::nullopt;
  if (standing == Standing::newcomer && !can_admit(workers)) return "";
  // Its death lets the others go on at once, and without a majority.
  const bool is_left_behind = worker.elastic.generation < generation_ && is_member(standing);
  if (worker.stopped_for > (is_left_behind ? std::min(grace_, worker.timeout) : worker.timeout)) {
    return fmt::format("rank {} has been stopped for {}", worker.rank,
                       name_duration(worker.stopped_for));
  }
  if (worker.dropped_for > grace_)
    return fmt::format("rank {} has been dropped from its job, and has not ended", worker.rank);
  return std::nullopt;
}

}  // namespace cohort::detail
