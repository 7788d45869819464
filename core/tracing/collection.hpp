// Brings the ranks' records to rank 0 at the end of a scope, and writes the trace and the summary.
// The records go through the control plane's store: a collective here would turn a rank that leaves
// early into a mismatch.
#pragma once

#include <string>

#include "call/topology.hpp"
#include "control/client.hpp"
#include "settings/settings.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {

/// Throws `Error` if a trace could not be written there.
void check_trace_file(const std::string& path);

class TraceCollection {
 public:
  /// Ends the recording, and sends this rank's record. It comes before the rank leaves the job.
  TraceCollection(Tracer& tracer, Client& control, const Settings& settings,
                  const Placement& placement);

  /// Once all ranks have left, rank 0 writes their trace. If the job has failed, each rank writes
  /// its own instead.
  void write() noexcept;

 private:
  [[nodiscard]] TraceRecord fetch(int rank) const;
  void write_for_all_ranks();

  const Tracer& tracer_;
  Client& control_;
  const Settings& settings_;
  const Placement& placement_;
  TraceRecord own_;
};

}  // namespace cohort::detail
