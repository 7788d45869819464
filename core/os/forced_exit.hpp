// How core ends a rank's process by force. It does so only where no exception can reach the
// application: a backend does not return, or the process's supervisor has gone.
#pragma once

#include <atomic>
#include <string>

namespace cohort::detail {

/// What `cohort::set_forced_exit_handler` has set, or null.
extern std::atomic<void (*)(const char* cause)> forced_exit_handler;

enum class ExitBy { status_1, sigkill };

/// Calls the handler with the cause, and then ends the process without running exit handlers.
[[noreturn]] void force_exit(const std::string& cause, ExitBy way = ExitBy::status_1);

}  // namespace cohort::detail
