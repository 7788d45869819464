// Collectives on byte strings whose lengths the other ranks do not know. Each is one call of two
// steps: the lengths, and then the contents. `type` is a `Request::value_type`.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "group/group.hpp"

namespace cohort::detail {

/// Returns every rank's bytes, in rank order.
std::vector<std::string> all_gather_bytes(Group& group, const std::string& bytes,
                                          std::string_view type, Purpose purpose,
                                          const CallOptions& options);

/// Replaces `bytes` by the root's.
void broadcast_bytes(Group& group, std::string& bytes, std::string_view type, int root,
                     const CallOptions& options);

}  // namespace cohort::detail
