// What GradientSync and the Coordinator both set up: their settings, and a group of their own.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "cohort/communicator.hpp"

namespace cohort::detail {

/// The scope's settings, which the HOROVOD_* variables override on a COHORT_NEGOTIATED backend.
struct TrainingSettings {
  bool negotiated = false;
  std::optional<std::size_t> fusion_bytes;
  Seconds stall_warning{};
  Seconds timeout{};
};

/// Throws an `Error` that names a variable with a bad value.
TrainingSettings training_settings(const Communicator& comm);

/// Collective. The same ranks, with a sequence of calls of their own. It is named after `owner`.
Communicator private_group(const Communicator& comm, const std::string& owner,
                           const CallOptions& options);

}  // namespace cohort::detail
