// Describes the backends that this process can run, and the job that it is in. Nothing here is
// collective.
#pragma once

#include <string>
#include <vector>

#include "cohort/constants.h"

namespace cohort {

/// One backend that was found.
struct BackendInfo {
  std::string name;     ///< The string to pass to `Parallel`.
  std::string path;     ///< The plugin's file; empty if it is built in or registered.
  std::string version;  ///< The version of the library that it uses, such as "Open MPI 4.1.4".
  std::string problem;  ///< Why it cannot run here; empty if it can.
};

/// Every backend on the search path, sorted by name. It loads them, but starts neither MPI nor
/// CUDA.
[[nodiscard]] COHORT_API std::vector<BackendInfo> describe_backends();

/// The names of the backends that can run here.
[[nodiscard]] COHORT_API std::vector<std::string> available_backends();

/// This node's hostname.
[[nodiscard]] COHORT_API std::string hostname();

/// The library's version, such as "1.0.0".
[[nodiscard]] COHORT_API std::string version();

/// Prints this rank's backend, its rank and node, its device and the settings to standard output.
COHORT_API void show_config();

/// A report of what every rank is doing, with the last calls of the ranks that differ from the
/// rest. Any thread of any rank may ask for it. It lists the ranks that do not answer within half a
/// second.
[[nodiscard]] COHORT_API std::string job_report();

}  // namespace cohort
