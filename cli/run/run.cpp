#include "run/run.hpp"

#include <fmt/format.h>

#include <csignal>
#include <memory>

#include "cohort/error.hpp"
#include "launch/launch.hpp"
#include "run/relay.hpp"
#include "spawn/process.hpp"
#include "spawn/supervisor.hpp"
#include "util/system.hpp"
#include "util/text.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

struct Flags {
  Options options;
  std::optional<int> max_restarts;
  std::optional<std::string> backend;
  std::optional<std::string> log_dir;
  bool no_prefix = false;
  bool no_python = false;
  std::vector<std::string> command;
};

// Kubernetes operators give torchrun its flags as PET_* variables, and so they give us ours.
void read_operator_variables(Flags& flags, const Environment& environment) {
  const auto fill = [&](std::optional<int>& flag, const std::string& name, int lowest) {
    const auto value = lookup(environment, "PET_" + name);
    if (flag || !value || lookup(environment, "COHORT_" + name)) return;
    flag = parse_bounded("PET_" + name, *value, lowest, rank_limit);
  };
  Options& options = flags.options;
  fill(options.nproc_per_node, "NPROC_PER_NODE", 1);
  fill(options.nnodes, "NNODES", 1);
  fill(options.master_port, "MASTER_PORT", 1);
  fill(flags.max_restarts, "MAX_RESTARTS", 0);
  if (options.nnodes != 1) fill(options.node_rank, "NODE_RANK", 0);
  if (!options.master_addr && !lookup(environment, "COHORT_MASTER_ADDR")) {
    options.master_addr = lookup(environment, "PET_MASTER_ADDR");
  }
}

NodePlan one_node_plan(const Settings& settings) {
  NodePlan plan;
  plan.master_addr = settings.master_addr.value_or("127.0.0.1");
  // cohort's own ranks meet on a private socket. The port is for a PyTorch script, and is free
  // again by the time that starts.
  const Fd trial = listen_on({"127.0.0.1", settings.master_port.value_or(0)});
  plan.master_port = local_endpoint(trial.get()).port;
  plan.job_id = random_token();
  return plan;
}

// A launcher that started one `cohort run` on each node knows what the flags leave out.
NodePlan several_node_plan(const Settings& settings, const Environment& environment) {
  NodePlan plan;
  plan.nnodes = *settings.nnodes;
  auto node_rank = settings.node_rank;
  auto address = settings.master_addr ? settings.master_addr : lookup(environment, "MASTER_ADDR");
  auto port = settings.master_port;
  if (const auto variable = lookup(environment, "MASTER_PORT"); variable && !port) {
    port = parse_bounded("MASTER_PORT", *variable, 1, 65535);
  }
  if (!node_rank || !address) {
    if (const Launch outer = detect_launch(environment); outer.world_size == plan.nnodes) {
      if (!node_rank) node_rank = outer.rank;
      if (!address) address = outer.master_addr;
      if (!port) port = outer.master_port;
      plan.job_id = outer.job_id;
    }
  }
  const char* missing = !node_rank ? "--node-rank" : "--master-addr";
  if (!node_rank || (!address && !settings.init_method)) {
    throw Error(fmt::format("--nnodes is {}, so {} must be given too", plan.nnodes, missing));
  }
  plan.node_rank = *node_rank;
  plan.master_addr = address.value_or("");
  plan.master_port = port.value_or(default_master_port);
  return plan;
}

NodePlan make_plan(const Settings& settings, const Environment& environment) {
  NodePlan plan = settings.nnodes.value_or(1) == 1 ? one_node_plan(settings)
                                                   : several_node_plan(settings, environment);
  plan.nproc_per_node = settings.nproc_per_node.value_or(1);
  if (plan.nnodes > rank_limit / plan.nproc_per_node) {
    throw Error(
        fmt::format("{} nodes of {} processes are more than the {} ranks that a job may have",
                    plan.nnodes, plan.nproc_per_node, rank_limit));
  }
  return plan;
}

// What all of this node's workers get, beside their places in the job.
Environment common_variables(const Flags& flags, const NodePlan& plan, const Environment& outer) {
  Environment variables{
      {"TORCHELASTIC_MAX_RESTARTS", std::to_string(flags.max_restarts.value_or(0))}};
  if (flags.backend) variables["COHORT_BACKEND"] = *flags.backend;
  if (plan.nnodes == 1) variables["COHORT_TOKEN"] = random_token();
  // These were meant for us, and the flags may have overruled them.
  for (const char* name : {"nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port"}) {
    if (outer.contains(variable_of(name))) variables[variable_of(name)] = "";
  }
  // As under torchrun: lines appear as they are printed, and workers do not each take every core.
  if (!outer.contains("PYTHONUNBUFFERED")) variables["PYTHONUNBUFFERED"] = "1";
  if (plan.nproc_per_node > 1 && !outer.contains("OMP_NUM_THREADS")) {
    variables["OMP_NUM_THREADS"] = "1";
  }
  return variables;
}

// Prints a line, unless the reader of standard error has gone or is still stalled after `patience`.
void print_if_read(const std::string& message, Seconds patience) {
  if (can_print(patience)) print_line(message);
}

JobOutcome supervise(const Flags& flags, const Settings& settings, const NodePlan& plan,
                     const Environment& outer, std::optional<Relay>& relay) {
  Supervisor supervisor(settings, plan.nnodes * plan.nproc_per_node);
  supervisor.forward(SIGUSR1);
  supervisor.forward(SIGUSR2);
  const Environment common = common_variables(flags, plan, outer);
  for (int local_rank = 0; local_rank < plan.nproc_per_node; ++local_rank) {
    Child child{.rank = (plan.node_rank * plan.nproc_per_node) + local_rank,
                .command = flags.command,
                .environment = worker_environment(plan, local_rank, outer),
                .own_session = true};
    child.environment.insert(common.begin(), common.end());
    const Relay::Ends ends = relay ? relay->add(child.rank) : Relay::Ends{};
    child.output = ends.output.get();
    child.errors = ends.errors.get();
    supervisor.start(child);
  }
  if (relay) relay->start(supervisor);
  return supervisor.wait();
}

// A job that has succeeded waits for a stalled reader, as any program does. One that has failed
// must be able to restart, and one that was told to stop must do so.
Seconds patience_with_readers(const JobOutcome& outcome, const Settings& settings) {
  if (outcome.signal != 0) return settings.grace;
  return outcome.failure ? std::chrono::seconds(10) : forever;
}

JobOutcome run_once(const Flags& flags, const Settings& settings, const NodePlan& plan,
                    const Environment& outer) {
  // The relay outlives the supervisor, so that Ctrl-C works while it waits for a slow reader.
  std::optional<Relay> relay;
  if (!flags.no_prefix || flags.log_dir) relay.emplace(!flags.no_prefix, flags.log_dir);
  JobOutcome outcome = supervise(flags, settings, plan, outer, relay);
  const auto loss = relay ? relay->finish(patience_with_readers(outcome, settings)) : std::nullopt;
  if (!loss) return outcome;
  if (!outcome.failure) outcome.failure = loss;
  const bool is_given_as_cause = outcome.signal == 0 && outcome.failure->message == loss->message;
  if (!is_given_as_cause) print_if_read(loss->message, Seconds(0));
  return outcome;
}

int run(Flags flags) {
  open_standard_descriptors();
  const Environment environment = current_environment();
  read_operator_variables(flags, environment);
  const int max_restarts = parse_bounded(
      "--max-restarts", std::to_string(flags.max_restarts.value_or(0)), 0, 1'000'000'000);
  const Settings settings = resolve_settings(flags.options, environment);
  NodePlan plan = make_plan(settings, environment);
  reserve_descriptors(5 * plan.nproc_per_node);
  for (;; ++plan.restart_count) {
    const JobOutcome outcome = run_once(flags, settings, plan, environment);
    // Workers may take SIGTERM as a request to save and stop, and succeed.
    if (outcome.signal == SIGTERM && !outcome.failure) return 0;
    if (outcome.signal != 0) return 128 + outcome.signal;
    if (!outcome.failure) return 0;
    const JobFailure& failure = *outcome.failure;
    if (plan.restart_count == max_restarts || failure.cannot_execute) {
      print_if_read(failure.message, settings.grace);
      return failure.exit_status;
    }
    print_if_read(
        fmt::format("{}; restart {} of {}", failure.message, plan.restart_count + 1, max_restarts),
        settings.grace);
  }
}

}  // namespace

Command run_command() {
  auto flags = std::make_shared<Flags>();
  Options& options = flags->options;
  return {
      .name = "run",
      .help = "Start this node's ranks of a job: cohort run -n N [options] -- PROGRAM [ARGS...]",
      .arguments =
          {{"-n,--nproc-per-node,--nproc_per_node", &options.nproc_per_node,
            "Processes on this node (1)"},
           {"--nnodes", &options.nnodes, "Nodes in the job, each with its own cohort run (1)"},
           {"--node-rank,--node_rank", &options.node_rank, "This node's index, from 0"},
           {"--master-addr,--master_addr", &options.master_addr, "The host of node 0"},
           {"--master-port,--master_port", &options.master_port,
            "A free port on node 0 (29500; on one node, any)"},
           {"--max-restarts,--max_restarts", &flags->max_restarts,
            "Start all workers again after a failure, at most so often (0)"},
           {"--backend", &flags->backend, "What the backend \"auto\" means in the workers"},
           {"--log-dir,--log_dir", &flags->log_dir,
            "Also add each rank's output to rank_N.log in this folder"},
           {"--no-prefix,--no_prefix", &flags->no_prefix, "Do not put [rank N] before each line"},
           {"--no-python,--no_python", &flags->no_python,
            "Accepted for torchrun's sake; PROGRAM is always run as it is"}},
      .run = [flags] { return run(*flags); },
      .program = &flags->command,
  };
}

}  // namespace cohort::cli
