// A backend made of two others, such as "shm+gloo": one inside each node, and one between nodes.
#pragma once

#include "plugin/loader.hpp"

namespace cohort::detail {

/// Whether `inner` is for one node, and `outer` moves host memory across the network.
bool can_compose(const Backend& inner, const Backend& outer);

/// Throws `Error` unless `can_compose`.
Backend compose(Backend inner, Backend outer);

}  // namespace cohort::detail
