#include "run/run.hpp"

#include <fmt/format.h>

#include <csignal>
#include <memory>

#include "os/printing.hpp"
#include "run/flags.hpp"
#include "run/output.hpp"
#include "run/plan.hpp"
#include "run/relay.hpp"
#include "run/workers.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

// This node's part of a job, as the flags describe it.
struct NodeJob {
  Settings settings;
  Workers workers;
  Output output;
  NodePlan plan;
};

// Prints a line, unless the reader of standard error has gone or is still stalled after `timeout`.
void print_if_read(const std::string& message, Seconds timeout) {
  if (can_print(timeout)) print_line(message);
}

JobOutcome supervise(const NodeJob& job, std::optional<Relay>& relay) {
  Supervisor supervisor(job.settings, job.plan);
  supervisor.forward(SIGUSR1);
  supervisor.forward(SIGUSR2);
  std::vector<WorkerSpec> children = job.workers.describe(job.plan, job.settings);
  const auto start = [&](WorkerSpec& child, const Relay::Ends& ends) {
    child.output = ends.output.get();
    child.errors = ends.errors.get();
    supervisor.start(child);
  };
  for (int local_rank = 0; local_rank < job.plan.nproc_per_node; ++local_rank) {
    start(children[local_rank],
          relay ? job.output.connect(*relay, job.plan, local_rank) : Relay::Ends{});
  }
  supervisor.on_replace([&](int rank, const ElasticLaunch& launch) {
    const int local_rank = rank - job.plan.first_rank();
    WorkerSpec& child = children[local_rank];
    child.environment[elastic_variable] = launch.text();
    child.is_newcomer = launch.is_newcomer;
    start(child, relay ? relay->renew(local_rank) : Relay::Ends{});
  });
  if (relay) relay->start(supervisor);
  return supervisor.wait();
}

// A job that has succeeded waits for a stalled reader, as any program does. One that has failed
// must be able to restart, and one that was told to stop must do so.
Seconds timeout_for_readers(const JobOutcome& outcome, const Settings& settings) {
  if (outcome.signal != 0) return settings.grace;
  return outcome.failure ? std::chrono::seconds(10) : forever;
}

JobOutcome run_once(const NodeJob& job) {
  // The relay outlives the supervisor, so that Ctrl-C works while it waits for a slow reader.
  std::optional<Relay> relay;
  if (job.output.needs_relay()) relay.emplace();
  JobOutcome outcome = supervise(job, relay);
  auto loss = relay ? relay->finish(timeout_for_readers(outcome, job.settings)) : std::nullopt;
  if (!loss) return outcome;
  if (!outcome.failure) {
    outcome.failure = Failure{.message = loss->message};
    outcome.exit_status = loss->exit_status;
    loss->is_cause = true;
  }
  // The job's failure is printed later, unless a signal has ended the job.
  if (outcome.signal != 0 || !loss->is_cause) print_if_read(loss->message, Seconds(0));
  return outcome;
}

int run(Flags& flags) {
  open_standard_descriptors();
  const Environment environment = current_environment();
  flags.complete(environment);
  const int max_restarts = flags.number("max-restarts", 0, 1'000'000'000).value_or(0);
  // All flags are judged before the plan is made, which may wait for other nodes.
  NodeJob job{read_settings(flags, environment),
              Workers(flags, environment, max_restarts),
              Output(flags, environment),
              {}};
  const Settings& settings = job.settings;
  NodePlan& plan = job.plan = make_plan(flags, settings, environment);
  job.output.choose_folder(plan);
  reserve_descriptors(7 * plan.nproc_per_node);
  for (int former_size = 0;; ++plan.restart_count) {
    const JobOutcome outcome = run_once(job);
    // Workers may take SIGTERM as a request to save and stop, and succeed.
    if (outcome.signal == SIGTERM && !outcome.failure) return 0;
    if (outcome.signal != 0) return 128 + outcome.signal;
    if (!outcome.failure) return 0;
    const Failure& failure = *outcome.failure;
    if (plan.restart_count == max_restarts || outcome.cannot_execute) {
      print_if_read(failure.message, settings.grace);
      return outcome.exit_status;
    }
    print_if_read(
        fmt::format("{}; restart {} of {}", failure.message, plan.restart_count + 1, max_restarts),
        settings.grace);
    // The nodes of an elastic job may be others by now, or may have gone on without this one.
    if (plan.elastic.door) {
      const int restart_count = plan.restart_count;
      if (outcome.last_size != 0) former_size = outcome.last_size;
      plan = make_plan(flags, settings, environment, former_size);
      plan.restart_count = restart_count;
    }
  }
}

}  // namespace

Command run_command() {
  auto flags = std::make_shared<Flags>();
  return {
      .name = "run",
      .help = "Start this node's ranks of a job: cohort run -n N [options] -- PROGRAM [ARGS...]",
      .arguments = flags->arguments(),
      .run = [flags] { return run(*flags); },
      .program = &flags->program,
      .refused = Flags::refused(),
  };
}

}  // namespace cohort::cli
