// What this process can run, and what it is running.
#pragma once

#include <string>
#include <vector>

#include "cohort/constants.h"

namespace cohort {

/// One backend that was found.
struct BackendInfo {
  std::string name;     ///< What `Parallel` takes.
  std::string path;     ///< Empty for one that is built in or registered in this process.
  std::string version;  ///< Of the library behind it, such as "Open MPI 4.1.4".
  std::string problem;  ///< Why it cannot run here; empty if it can.
};

/// Every backend on the search path, sorted by name. It loads them, but starts neither MPI nor
/// CUDA.
[[nodiscard]] COHORT_API std::vector<BackendInfo> describe_backends();

/// The names of the backends that can run here.
[[nodiscard]] COHORT_API std::vector<std::string> available_backends();

/// This machine's name.
[[nodiscard]] COHORT_API std::string hostname();

/// The library's version, such as "1.0.0".
[[nodiscard]] COHORT_API std::string version();

/// Prints this rank's backend, place in the job, device and settings to standard output.
COHORT_API void show_config();

/// What every rank is doing, and the last calls of those that differ. Not collective: any thread of
/// any rank may ask. Ranks that do not answer within half a second are listed as such.
[[nodiscard]] COHORT_API std::string job_report();

}  // namespace cohort
