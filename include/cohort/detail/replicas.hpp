// The functions of libcohort with which the header-only libtorch adapter keeps the ranks' models
// equal. They are not for applications.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort {

class GradientSync;

namespace detail {

/// Collective. If the ranks' `items` differ, it fails the job with a `MismatchError` that names
/// `caller` and shows the first difference.
COHORT_API void require_agreement(const Communicator& comm, std::string_view caller,
                                  const std::vector<std::string>& items,
                                  const CallOptions& options);

/// Collective. Does what `check_replicas` does, but its error calls each buffer by its entry in
/// `names`. Different names also count as a difference.
COHORT_API void check_named_replicas(const std::vector<ConstBuffer>& buffers,
                                     const std::vector<std::string>& names,
                                     const Communicator& comm, const CallOptions& options);

/// Starts the step's remaining buckets and returns at once, so that the other ranks can finish the
/// step before this one calls `finish()`. Every parameter must be ready. Not for Adasum.
COHORT_API void start_remaining_buckets(GradientSync& sync, const CallOptions& options);

}  // namespace detail
}  // namespace cohort
