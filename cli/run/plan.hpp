// From the flags and what lies around `cohort run` to this node's share of the job.
#pragma once

#include "launch/launch.hpp"
#include "run/flags.hpp"

namespace cohort::cli {

/// The settings that `cohort run` itself obeys. Those that place it in a job are left to the flags.
detail::Settings read_settings(const Flags& flags, const detail::Environment& environment);

/// With the rendezvous backend c10d it waits for the other nodes. Throws `Error`. For
/// `former_size`, see `NodeRendezvous`.
detail::NodePlan make_plan(const Flags& flags, const detail::Settings& settings,
                           const detail::Environment& environment, int former_size = 0);

}  // namespace cohort::cli
