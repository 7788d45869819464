// What the training layer needs from core beyond the public interface.
#pragma once

#include <cstddef>
#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "cohort/communicator.hpp"
#include "cohort/detail/replicas.hpp"
#include "os/log.hpp"

namespace cohort::detail {

class Job;

/// The scope's settings, with the HOROVOD_* variables on top where the backend is negotiated.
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

/// Ends the scope on every rank with this error. Returns the job's first cause, which may be
/// another.
std::exception_ptr fail_job(Job& job, const std::exception_ptr& error) noexcept;

/// Collective. Whether all ranks pass the same number.
bool same_everywhere(const Communicator& comm, std::uint64_t value, const CallOptions& options);

/// Throws outside a scope if a launcher announces several ranks, each of which would act as rank 0.
void require_real_world(const Communicator& comm);

/// The error, with advice to join if it says that a rank left early.
std::exception_ptr with_join_hint(const std::exception_ptr& error);

}  // namespace cohort::detail
