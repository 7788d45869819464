// Brings the ranks' records to rank 0 at the end of a scope, and writes the trace and the summary.
// The records go through the control plane's store: a collective here would turn a rank that leaves
// early into a mismatch.
#pragma once

#include <functional>
#include <string>

#include "call/topology.hpp"
#include "control/client.hpp"
#include "settings/settings.hpp"
#include "tracing/tracer.hpp"

namespace cohort::detail {

/// Throws `Error` if a trace could not be written there.
void check_trace_file(const std::string& path);

/// Ends the recording, sends this rank's record, and calls `leave`, which must wait for all ranks
/// to leave the job. Then rank 0 writes their trace or, if the job has failed, each rank its own.
void finish_trace(Tracer& tracer, Client& control, const Settings& settings,
                  const Placement& placement, const std::function<void()>& leave) noexcept;

}  // namespace cohort::detail
