// Takes a process from its launcher's variables to a working world.
#pragma once

#include <memory>
#include <string>

#include "group/group.hpp"
#include "launch/rendezvous.hpp"

namespace cohort::detail {

/// Collective. `rendezvous` is how the ranks find the control plane's server; if it is null, the
/// launcher and the settings decide.
std::shared_ptr<Group> join_job(const std::string& backend, const Settings& settings, Launch launch,
                                std::unique_ptr<Rendezvous> rendezvous);

}  // namespace cohort::detail
