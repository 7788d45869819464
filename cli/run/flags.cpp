#include "run/flags.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cohort/error.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

struct Flag {
  const char* names;
  /// Empty for a flag that --help leaves out.
  const char* help = "";
  bool is_switch = false;
  /// Whether torchrun reads it from a PET_* variable too.
  bool has_pet = false;
  /// The variable that the flag stands for, and for a switch its value.
  const char* variable = "";
  const char* value = "";
};

// clang-format off
constexpr std::array taken_flags{
    Flag{.names = "-n,--nproc-per-node",
         .help = "Processes on this node: a number, cpu, gpu, or auto for GPUs or else CPUs (1)",
         .has_pet = true},
    Flag{.names = "-np,--num-proc", .help = "Or -np: processes in the whole job"},
    Flag{.names = "--nnodes", .help = "Nodes in the job, each with its own cohort run: N, or MIN:MAX for an elastic job (1)",
         .has_pet = true},
    Flag{.names = "--node-rank", .help = "This node's index, from 0",
         .has_pet = true},
    Flag{.names = "--master-addr", .help = "The host of node 0", .has_pet = true},
    Flag{.names = "--master-port", .help = "A free port on node 0 (29500; on one node, any)",
         .has_pet = true},
    Flag{.names = "--standalone", .help = "Run on this node alone, whatever the variables say",
         .is_switch = true, .has_pet = true},
    Flag{.names = "--rdzv-backend", .help = "static, or c10d for nodes that agree on their indices",
         .has_pet = true},
    Flag{.names = "--rdzv-endpoint", .help = "HOST:PORT on one of the nodes, where they meet",
         .has_pet = true},
    Flag{.names = "--rdzv-id", .help = "The job's name, the same on all nodes", .has_pet = true},
    Flag{.names = "--max-restarts",
         .help = "Start all workers again after a failure, at most so often (0)", .has_pet = true},
    Flag{.names = "--min-np,--min-num-proc,--min-ranks",
         .help = "Make the job elastic: it goes on while so many ranks are left",
         .variable = "COHORT_MIN_RANKS"},
    Flag{.names = "--replace-ranks",
         .help = "In an elastic job, start a new worker for a dead one, at most so often (0)",
         .variable = "COHORT_REPLACE_RANKS"},
    Flag{.names = "--backend", .help = "What the backend \"auto\" means in the workers",
         .variable = "COHORT_BACKEND"},
    Flag{.names = "--bind",
         .help = "Bind each process to its own cores, or to a NUMA node: cores, numa or none (none)",
         .variable = "COHORT_BIND"},
    Flag{.names = "--output-filename,--log-dir",
         .help = "Also add each rank's output to rank_N.log in this folder", .has_pet = true},
    Flag{.names = "-t,--tee",
         .help = "Copy to files: 1 for output, 2 for errors, 3 for both, or by local rank as in 0:3,1:2",
         .has_pet = true},
    Flag{.names = "-r,--re,--redirects", .help = "Send to files only, in the same form", .has_pet = true},
    Flag{.names = "--local-ranks-filter", .help = "Show only these local ranks' lines, as in 0,2",
         .has_pet = true},
    Flag{.names = "--no-prefix", .help = "Do not put [rank N] before each line", .is_switch = true},
    Flag{.names = "-m,--module", .help = "PROGRAM is a Python module",
         .is_switch = true, .has_pet = true},
    Flag{.names = "--no-python", .help = "Run PROGRAM as it is, even if its name ends in .py",
         .is_switch = true, .has_pet = true},

    // The rest of torchrun's.
    Flag{.names = "--rdzv-conf", .has_pet = true},
    Flag{.names = "--local-addr", .has_pet = true},
    Flag{.names = "--role", .has_pet = true},
    Flag{.names = "--log-line-prefix-template", .has_pet = true},
    Flag{.names = "--run-path", .is_switch = true, .has_pet = true},
    Flag{.names = "--virtual-local-rank", .is_switch = true, .has_pet = true},
    Flag{.names = "--signals-to-handle", .has_pet = true},
    Flag{.names = "--event-log-handler", .has_pet = true},
    Flag{.names = "--shutdown-timeout", .has_pet = true, .variable = "COHORT_STOP_GRACE"},

    // The rest of horovodrun's.
    Flag{.names = "-H,--hosts"},
    Flag{.names = "--gloo", .is_switch = true, .variable = "COHORT_BACKEND", .value = "gloo"},
    Flag{.names = "--verbose", .is_switch = true, .variable = "COHORT_LOG", .value = "debug"},
    Flag{.names = "--start-timeout", .variable = "COHORT_STARTUP_TIMEOUT"},
    Flag{.names = "--gloo-timeout-seconds", .variable = "COHORT_TIMEOUT"},
    Flag{.names = "--network-interface,--network-interfaces", .variable = "COHORT_INTERFACE"},
    Flag{.names = "--timeline-filename", .variable = "COHORT_TRACE"},
    Flag{.names = "--stall-check", .is_switch = true,
         .variable = "HOROVOD_STALL_CHECK_DISABLE", .value = "0"},
    Flag{.names = "--no-stall-check", .is_switch = true,
         .variable = "HOROVOD_STALL_CHECK_DISABLE", .value = "1"},
    Flag{.names = "--stall-check-warning-time-seconds",
         .variable = "HOROVOD_STALL_CHECK_TIME_SECONDS"},
    Flag{.names = "--stall-check-shutdown-time-seconds",
         .variable = "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"},
    Flag{.names = "--fusion-threshold-mb"},

    // These ask for what cohort does anyway: it sees a worker end at once, starts each as a fresh
    // program with its place in variables, and keeps no cache.
    Flag{.names = "--monitor-interval"},
    Flag{.names = "--start-method"},
    Flag{.names = "--use-env", .is_switch = true},
    Flag{.names = "--disable-cache", .is_switch = true},
};

constexpr const char* instead_of_filters = "use --tee 3, and grep its files";

// Options, separated by blanks, and what to do instead.
constexpr std::array<std::pair<const char*, const char*>, 17> refused_flags{{
    {"--duplicate-stdout-filters --duplicate-stderr-filters", instead_of_filters},
    {"--logs-specs", "use --log-dir, --tee and --redirects"},
    {"--numa-binding",
     "use --bind numa in place of node, or --bind cores in place of exclusive. They go by local "
     "rank, not by where its GPU is; for that, run the program under numactl from a script that "
     "reads LOCAL_RANK"},
    {"--binding-args --thread-affinity --bind-to --cpu-bind", "use --bind cores or --bind numa"},
    {"--print-completion", "cohort run --help lists the flags"},
    {"-hostfile,--hostfile -p,--ssh-port -i,--ssh-identity-file",
     "it starts processes on this node only, so run it on each node with --nnodes, or use mpirun"},
    {"--mpi --mpi-args --tcp --jsrun", "start the program with mpirun or jsrun itself"},
    {"--mpi-threads-disable --no-mpi-threads-disable",
     "call MPI_Init_thread in the program, with the level that you want"},
    {"--max-np,--max-num-proc --slots-per-host --elastic-timeout --reset-limit "
     "--blacklist-cooldown-range --host-discovery-script",
     "nodes join an elastic job by themselves, so run it on each with --nnodes=MIN:MAX"},
    {"--hierarchical-allreduce --hierarchical-allgather --torus-allreduce",
     "use --backend shm+gloo, which crosses the network once per node"},
    {"--no-hierarchical-allreduce --no-hierarchical-allgather --no-torus-allreduce",
     "use --backend gloo, which treats all ranks alike"},
    {"--cycle-time-ms --cache-capacity --num-nccl-streams --autotune --no-autotune "
     "--autotune-log-file --autotune-warmup-samples --autotune-steps-per-sample "
     "--autotune-bayes-opt-max-samples --autotune-gaussian-process-noise",
     "leave it out: only --fusion-threshold-mb can be tuned, and cohort bench measures a backend"},
    {"--timeline-mark-cycles --no-timeline-mark-cycles",
     "leave it out: there are no cycles, and --timeline-filename records every call"},
    {"--log-level", "set COHORT_LOG to error, warning or debug"},
    {"--log-with-timestamp --log-without-timestamp --log-hide-timestamp --no-log-hide-timestamp "
     "-prefix-timestamp,--prefix-output-with-timestamp",
     "lines carry no times, so pipe them through ts, or use --timeline-filename"},
    {"--config-file", "use flags and COHORT_* variables"},
    {"-cb,--check-build -v,--version", "use cohort info, or cohort --version"},
}};
// clang-format on

std::string name_of(std::string_view names) {
  return std::string(names.substr(names.rfind("--") + 2));
}

std::string with_underscores(std::string name) {
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace

std::string Flags::Value::phrase() const { return source + " is " + quote(text); }

std::vector<Argument> Flags::arguments() {
  std::vector<Argument> arguments;
  for (const Flag& flag : taken_flags) {
    const std::string name = name_of(flag.names);
    if (flag.is_switch) {
      arguments.push_back({flag.names, &switches_[name], flag.help});
    } else if (name == "network-interfaces") {
      arguments.push_back({flag.names, &interfaces_, flag.help});
    } else {
      arguments.push_back({flag.names, &typed_[name], flag.help});
    }
  }
  return arguments;
}

std::vector<std::pair<std::string, std::string>> Flags::refused() {
  std::vector<std::pair<std::string, std::string>> options;
  for (const auto& [list, instead] : refused_flags) {
    for (const std::string& names : split(list, ' ')) options.emplace_back(names, instead);
  }
  return options;
}

void Flags::complete(const Environment& environment) {
  typed_["network-interfaces"] = join(interfaces_, ",");
  for (const Flag& flag : taken_flags) {
    const std::string name = name_of(flag.names);
    const std::string setting = with_underscores(name);
    const bool is_setting = std::ranges::count(place_settings, setting) != 0;
    const std::string typed = switches_[name] ? "1" : typed_[name].value_or("");
    if (!typed.empty()) {
      values_[name] = {typed, is_setting ? setting : "--" + name, true};
      continue;
    }
    if (typed_[name] && is_setting) throw Error(fmt::format("--{} is empty", name));
    for (const std::string& variable : {is_setting ? variable_of(setting) : "",
                                        flag.has_pet ? "PET_" + uppercase(setting) : ""}) {
      const auto text = variable.empty() ? std::nullopt : lookup(environment, variable);
      if (text && !describes_a_service(variable, environment))
        values_.try_emplace(name, Value{*text, variable, false});
    }
  }
  for (const char* variable : {"PET_DUPLICATE_STDOUT_FILTERS", "PET_DUPLICATE_STDERR_FILTERS"}) {
    if (lookup(environment, variable)) {
      throw Error(fmt::format("`cohort run` cannot honour {}; {}", variable, instead_of_filters));
    }
  }
}

std::optional<Flags::Value> Flags::get(const std::string& name) const {
  const auto found = values_.find(name);
  return found != values_.end() ? std::optional(found->second) : std::nullopt;
}

std::string Flags::text(const std::string& name, const std::string& otherwise) const {
  const auto value = get(name);
  return value ? value->text : otherwise;
}

std::optional<int> Flags::number(const std::string& name, int lowest, int highest) const {
  const auto value = get(name);
  if (!value) return std::nullopt;
  return parse_bounded(value->source, value->text, lowest, highest);
}

bool Flags::is_on(const std::string& name) const {
  const auto value = get(name);
  if (!value) return false;
  const auto on = parse_switch(value->text);
  if (!on) throw Error(value->phrase() + ", but must be 1 or 0");
  return *on;
}

Environment Flags::variables() const {
  Environment variables;
  for (const Flag& flag : taken_flags) {
    const auto value = get(name_of(flag.names));
    if (!value || *flag.variable == '\0') continue;
    std::string text = flag.is_switch ? flag.value : value->text;
    // torchrun takes 0 for no wait at all, and cohort's times are positive.
    if (name_of(flag.names) == "shutdown-timeout" && text == "0") text = "1ms";
    try {
      resolve_settings({}, {{flag.variable, text}});
    } catch (const Error&) {
      throw Error(
          fmt::format("{} sets a variable: {}", value->source, text_of(std::current_exception())));
    }
    variables.try_emplace(flag.variable, text);
  }
  if (const auto mebibytes = number("fusion-threshold-mb", 0, 1 << 20)) {
    variables["HOROVOD_FUSION_THRESHOLD"] = std::to_string(std::int64_t{*mebibytes} << 20);
  }
  return variables;
}

}  // namespace cohort::cli
