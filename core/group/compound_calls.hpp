// Collectives of two steps. In the first the ranks exchange sizes, and the second depends on them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "group/group.hpp"

namespace cohort::detail {

/// Communicator::allocate. If some rank's machine cannot hold the memory, every rank throws the
/// same `Error`, and the group stays usable.
std::shared_ptr<void> allocate(Group& group, std::size_t bytes, const CallOptions& options);

/// The same for Communicator::allocate_device. It selects this rank's device.
std::shared_ptr<void> allocate_device(Group& group, std::size_t bytes, const CallOptions& options);

/// Returns every rank's bytes, in rank order. `type` is a `Request::value_type`.
std::vector<std::string> all_gather_bytes(Group& group, const std::string& bytes,
                                          std::string_view type, Purpose purpose,
                                          const CallOptions& options);

/// Replaces `bytes` by the root's.
void broadcast_bytes(Group& group, std::string& bytes, std::string_view type, int root,
                     const CallOptions& options);

}  // namespace cohort::detail
