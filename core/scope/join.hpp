// Takes a process from its launcher's variables to a working world.
#pragma once

#include <memory>
#include <string>

#include "group/group.hpp"
#include "launch/rendezvous.hpp"

namespace cohort::detail {

/// Collective. With a null `rendezvous`, the ranks meet in the launcher's way.
std::shared_ptr<Group> join_job(const std::string& backend, const Settings& settings, Launch launch,
                                std::unique_ptr<Rendezvous> rendezvous);

/// The world of one that serves outside any scope. It has no thread and no socket.
std::shared_ptr<Group> make_lone_world();

}  // namespace cohort::detail
