// What cohort's Python package needs to tell libcohort, or to ask it, because its process is an
// interpreter's. It is not for applications.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/constants.h"

namespace cohort::detail {

/// Lists, by their kernel's ids, the threads that cannot make a call at present, and so cannot end
/// a deadlock. It replaces the earlier list. From the first use on, signal handlers do not count as
/// a way out either, since an interpreter defers them.
COHORT_API void set_passive_threads(const std::vector<int>& ids);

/// What starts a fresh process for a `Worker`, in place of this process's own command line.
COHORT_API void set_worker_command(std::vector<std::string> command);

/// The rank and world size that a launcher has given this process, or nothing if there is no
/// launcher. The size is 0 if only MPI can tell it. Throws `Error` for a bad variable.
[[nodiscard]] COHORT_API std::optional<std::pair<int, int>> launched_as();

/// The address at which the other ranks of the open scope can reach this node.
[[nodiscard]] COHORT_API std::string node_address();

/// Whether a call of the open scope is in progress.
[[nodiscard]] COHORT_API bool has_call_in_progress();

}  // namespace cohort::detail
