// Tracing from a scope's start to its end.
#pragma once

#include <functional>
#include <optional>
#include <string>

namespace cohort::detail {

class Group;
class Job;
struct Backend;
struct Settings;

/// The `trace` setting, or else on a negotiated backend HOROVOD_TIMELINE.
std::optional<std::string> trace_path(const Settings& settings, const Backend& backend);

/// Gives the job a tracer if the settings ask for one, and is then collective. Fails the job if
/// rank 0 cannot write the trace.
void start_tracing(Group& world);

/// Calls `leave`, and has rank 0 write the trace and the summary once all ranks have left. The
/// records go through the store: a collective here would turn an early leaver into a mismatch.
void finish_tracing(Job& job, const std::function<void()>& leave) noexcept;

}  // namespace cohort::detail
