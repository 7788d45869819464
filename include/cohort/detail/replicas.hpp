// What the header-only libtorch adapter needs from libcohort. None of it is for applications.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort {

class GradientSync;

namespace detail {

/// Collective. Fails the job with a `MismatchError` that shows the first item in which the ranks
/// differ.
COHORT_API void require_agreement(const Communicator& comm, std::string_view caller,
                                  const std::vector<std::string>& items,
                                  const CallOptions& options);

/// Collective. `check_replicas`, with an error that calls each buffer by its entry in `names`.
/// Ranks whose names differ have diverged too.
COHORT_API void check_named_replicas(const std::vector<ConstBuffer>& buffers,
                                     const std::vector<std::string>& names,
                                     const Communicator& comm, const CallOptions& options);

/// Starts the step's remaining buckets and returns at once, so that the other ranks can finish the
/// step before this one calls `finish()`. Every parameter must be ready. Not for Adasum.
COHORT_API void start_remaining_buckets(GradientSync& sync, const CallOptions& options);

}  // namespace detail
}  // namespace cohort
