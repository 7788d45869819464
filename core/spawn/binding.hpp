// Carries out the setting `bind`: chooses the CPUs of each of a node's workers, from those that
// this thread may use.
#pragma once

#include <optional>
#include <vector>

#include "launch/launch.hpp"
#include "os/cpu_shares.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::detail {

class Binding {
 public:
  /// Warns if the machine does not allow what the setting asks for.
  Binding(const Settings& settings, int workers);

  /// Puts a worker's CPUs into its description, and logs them.
  void apply(int local_rank, WorkerSpec& worker) const;

  /// How many threads each worker can keep busy on cores of its own, within the cgroup's CPU quota.
  /// None unless the workers have cores of their own.
  [[nodiscard]] std::optional<int> threads_per_worker() const { return threads_per_worker_; }

 private:
  Log log_;
  std::vector<CpuShare> shares_;  ///< By local rank. Empty if the workers are not bound.
  std::optional<int> threads_per_worker_;
};

/// For a rank that has joined a job: says so if `bind` is set, but was not known to whatever
/// started this process. Its threads and memory are in place by now, so it is left where it is.
void report_unused_binding(const Settings& settings, const Launch& launch);

}  // namespace cohort::detail
