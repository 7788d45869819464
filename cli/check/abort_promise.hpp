// Whether a backend must end its calls after a failure, or may leave it to core to end the process.
#pragma once

#include <cstdint>
#include <string>

namespace cohort::check {

/// What a plugin's table says about the calls that are in progress when a job fails, from
/// the strongest promise to the weakest.
enum class AbortPromise : std::uint8_t {
  ends_calls,
  none,        ///< It has no `abort`.
  unknown,     ///< It is of release 1.0, whose `DistModel` gives every backend an `abort`.
  whole_jobs,  ///< It has a launcher of its own, as MPI does, which may end all ranks together.
};

/// The promise of a backend that this process has loaded. For a composed one, its weakest part's.
[[nodiscard]] AbortPromise abort_promise_of(const std::string& backend);

}  // namespace cohort::check
