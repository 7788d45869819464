// Calls the backends' `at_exit`, with a timeout, as a process that has been a rank ends.
#pragma once

#include "plugin/loader.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// Has the backend's `at_exit` called when this process exits with status 0. If that stalls there
/// is a warning, and at the timeout the process ends with status 1.
void call_at_exit(const Backend& backend, const Settings& settings, int rank);

/// Calls them now. A forked worker must, since it does not run its parent's exit handlers.
void run_exit_hooks();

/// Whether any backend's `at_exit` is to be called.
[[nodiscard]] bool has_exit_hooks() noexcept;

/// Sees to it that none is called.
void forget_exit_hooks() noexcept;

}  // namespace cohort::detail
