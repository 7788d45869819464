#include "spawn/binding.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "os/capacity.hpp"
#include "os/system.hpp"

namespace cohort::detail {
namespace {

// Set in a worker that its supervisor has bound, to the list of its CPUs.
constexpr const char* bound_cpus_variable = "COHORT_RUN_CPUS";

// "CPU 3" or "CPUs 0-3,8"
std::string name_numbered(std::string_view noun, const std::vector<int>& numbers) {
  return fmt::format("{}{} {}", noun, numbers.size() == 1 ? "" : "s", format_ranges(numbers));
}

int threads_within_quota(int cores, int workers) {
  const double quota = cpu_quota();
  return quota > 0 ? std::clamp(static_cast<int>(quota / workers), 1, cores) : cores;
}

}  // namespace

Binding::Binding(const Settings& settings, int workers) : log_(settings.log) {
  if (settings.bind == Bind::none) return;
  const std::vector<int> allowed = allowed_cpus();
  const std::vector<Cpu> cpus = read_cpu_topology(allowed);
  if (settings.bind == Bind::cores && workers <= std::ssize(cpus)) {
    shares_ = share_cores(cpus, workers);
    const auto cores = static_cast<int>(numbers_of(shares_.front(), &Cpu::core).size());
    threads_per_worker_ = threads_within_quota(cores, workers);
    return;
  }
  shares_ = share_numa_nodes(cpus, workers);
  if (settings.bind == Bind::cores) {
    // Two ranks that were tied to one CPU could not move to another that is idle.
    log_.warning(
        fmt::format("bind is cores, but {} ranks have only {}, so the ranks of each NUMA node "
                    "share its CPUs; start fewer ranks, or set bind to numa or none",
                    workers, name_numbered("CPU", allowed)));
  } else if (numbers_of(cpus, &Cpu::numa_node).back() == Cpu::unknown_node) {
    log_.warning(
        "bind is numa, but /sys/devices/system/node lists no NUMA nodes, so each rank may use all "
        "CPUs");
  }
}

void Binding::apply(int local_rank, WorkerSpec& worker) const {
  if (shares_.empty()) return;
  const CpuShare& share = shares_.at(local_rank);
  worker.cpus = numbers_of(share, &Cpu::id);
  worker.environment[bound_cpus_variable] = format_ranges(worker.cpus);
  std::vector<int> nodes = numbers_of(share, &Cpu::numa_node);
  std::erase(nodes, Cpu::unknown_node);
  log_.debug(fmt::format("binding rank {} to {}{}", worker.rank, name_numbered("CPU", worker.cpus),
                         nodes.empty() ? "" : " on " + name_numbered("NUMA node", nodes)));
}

void report_unused_binding(const Settings& settings, const Launch& launch) {
  if (settings.bind == Bind::none) return;
  const bool is_ours = launch.launcher == "cohort";
  if (is_ours && lookup(current_environment(), bound_cpus_variable)) return;
  const std::string message = fmt::format(
      "the setting bind has no effect, since only a spawn and `cohort run --bind` bind ranks; rank "
      "{} keeps {}. {}",
      launch.rank, name_numbered("CPU", allowed_cpus()),
      is_ours ? "Give `cohort run` that flag"
              : "Ask the launcher instead, as with mpirun --bind-to or srun --cpu-bind");
  // One warning is enough for a job, and a process that runs alone competes with no other rank.
  const bool warns = launch.rank == 0 && launch.world_size > 1;
  settings.log.write(warns ? COHORT_LOG_WARNING : COHORT_LOG_DEBUG, message);
}

}  // namespace cohort::detail
