// Communicator::allocate: memory from the backend, once all ranks know that it will fit.
#pragma once

#include <memory>

#include "group/group.hpp"

namespace cohort::detail {

/// Collective. If some rank's machine cannot hold the memory, every rank throws the same `Error`,
/// and the group stays usable.
std::shared_ptr<void> allocate(Group& group, std::size_t bytes, const CallOptions& options);

}  // namespace cohort::detail
