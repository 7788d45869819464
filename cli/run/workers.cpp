#include "run/workers.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <fstream>

#include "cohort/error.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "run/node_rendezvous.hpp"
#include "spawn/binding.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

// One that names its own interpreter and can be run as it is keeps that.
bool is_python_script(const std::string& program) {
  if (!program.ends_with(".py")) return false;
  std::ifstream file(program);
  const bool has_slash = program.find('/') != std::string::npos;
  if (!file) return false;
  return !has_slash || ::access(program.c_str(), X_OK) != 0 || file.get() != '#' ||
         file.get() != '!';
}

std::vector<std::string> command_for(const Flags& flags, const Environment& outer) {
  std::vector<std::string> command = flags.program;
  const bool is_module = flags.is_on("module");
  const bool is_direct = flags.is_on("no-python");
  if (is_module && is_direct) throw Error("--module runs Python, so leave out --no-python");
  if (is_module) command.insert(command.begin(), "-m");
  if (is_module || flags.is_on("run-path") || (!is_direct && is_python_script(command[0]))) {
    command.insert(command.begin(), {lookup(outer, "PYTHON_EXEC").value_or("python3"), "-u"});
  }
  return command;
}

// torchrun's flags that cohort can honour only with some values.
void check_supervision_flags(const Flags& flags) {
  const std::string passed_on = "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2";
  for (const std::string& signal : split(flags.text("signals-to-handle"), ',')) {
    if (std::ranges::count(split(passed_on, ','), uppercase(cleaned(signal))) != 0) continue;
    throw Error(fmt::format("{}, but only {} are passed on; use one of those",
                            flags.get("signals-to-handle").value().phrase(), passed_on));
  }
  if (const auto handler = flags.get("event-log-handler"); handler && handler->text != "null") {
    throw Error(handler->phrase() +
                ", but there are no events to record; leave it out, and read failures and "
                "restarts on standard error");
  }
}

std::string gpu_of(int local_rank, const Environment& outer) {
  if (!outer.contains("CUDA_VISIBLE_DEVICES")) return std::to_string(local_rank);
  const std::string list = lookup(outer, "CUDA_VISIBLE_DEVICES").value_or("");
  const std::vector<std::string> gpus = split(list, ',');
  if (local_rank < std::ssize(gpus)) return cleaned(gpus[local_rank]);
  throw Error(fmt::format(
      "--virtual-local-rank needs a GPU for local rank {}, but CUDA_VISIBLE_DEVICES is {}",
      local_rank, quote(list)));
}

}  // namespace

Workers::Workers(const Flags& flags, Environment outer, int max_restarts)
    : outer_(std::move(outer)),
      command_(command_for(flags, outer_)),
      common_(flags.variables()),
      has_virtual_local_ranks_(flags.is_on("virtual-local-rank")) {
  check_supervision_flags(flags);
  common_["TORCHELASTIC_MAX_RESTARTS"] = std::to_string(max_restarts);
  common_["ROLE_NAME"] = flags.text("role", "default");
  // These were meant for us, and the flags may have overruled them.
  for (const char* name : Flags::place_settings) {
    if (outer_.contains(variable_of(name))) common_[variable_of(name)] = "";
  }
  // As under torchrun: lines appear as they are printed, and a failed NCCL call ends the worker.
  for (const char* name : {"PYTHONUNBUFFERED", "TORCH_NCCL_ASYNC_ERROR_HANDLING"}) {
    if (!outer_.contains(name)) common_[name] = "1";
  }
}

std::vector<WorkerSpec> Workers::describe(const NodePlan& plan, const Settings& settings) const {
  const Binding binding(settings, plan.nproc_per_node);
  Environment common = common_;
  if (plan.elastic.door) {
    common["COHORT_TOKEN"] = token_of_nodes(plan, settings);
  } else if (plan.nnodes == 1) {
    common["COHORT_TOKEN"] = random_token();
  }
  // Workers must not each take every core.
  if (plan.nproc_per_node > 1 && !outer_.contains("OMP_NUM_THREADS"))
    common["OMP_NUM_THREADS"] = std::to_string(binding.threads_per_worker().value_or(1));

  std::vector<WorkerSpec> children;
  for (int local_rank = 0; local_rank < plan.nproc_per_node; ++local_rank) {
    Environment variables = common;
    if (has_virtual_local_ranks_) {
      variables["LOCAL_RANK"] = "0";
      variables["CUDA_VISIBLE_DEVICES"] = gpu_of(local_rank, outer_);
    }
    variables.merge(worker_environment(plan, local_rank, outer_));
    children.push_back({.rank = plan.first_rank() + local_rank,
                        .command = command_,
                        .environment = std::move(variables),
                        .own_session = true,
                        .is_newcomer = plan.elastic.is_newcomer});
    binding.apply(local_rank, children.back());
  }
  return children;
}

}  // namespace cohort::cli
