// What the training layer needs from core beyond the public interface.
#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/detail/replicas.hpp"
#include "group/job.hpp"

namespace cohort::detail {

/// The scope's settings. On a backend with COHORT_NEGOTIATED, the HOROVOD_* variables override
/// them.
struct TrainingSettings {
  bool negotiated = false;
  std::optional<std::size_t> fusion_bytes;
  Seconds stall_warning{};
  Seconds timeout{};
  Log log;
};

/// Throws an `Error` that names a variable with a bad value.
TrainingSettings training_settings(const Communicator& comm);

/// Collective. The same ranks, with a sequence of calls of their own. It is named after `owner`.
Communicator private_group(const Communicator& comm, const std::string& owner,
                           const CallOptions& options);

/// Fails the job with an exception that this rank has caught, unless it has failed already. Returns
/// the error for the application: the job's first cause, which may be another.
std::exception_ptr fail_job(Job& job, const std::exception_ptr& error) noexcept;

/// Throws the job's failure with advice to call `join`, if the cause is a rank that left early. The
/// usual reason for that is that it had fewer batches. Otherwise it returns.
void advise_join_if_left_early(const FailureLatch& failure);

/// Collective. Whether all ranks pass the same number.
bool same_everywhere(const Communicator& comm, std::uint64_t value, const CallOptions& options);

/// Throws outside a scope if a launcher announces several ranks, each of which would act as rank 0.
void require_real_world(const Communicator& comm);

}  // namespace cohort::detail
