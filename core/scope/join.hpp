// Takes a process from its launcher's variables to a working world.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "group/group.hpp"
#include "launch/rendezvous.hpp"
#include "scope/choice.hpp"

namespace cohort::detail {

/// Collective. `rendezvous` is how the ranks find the control plane's server; if it is null, the
/// launcher and the settings decide.
std::shared_ptr<Group> join_job(const std::string& backend, const Settings& settings, Launch launch,
                                std::unique_ptr<Rendezvous> rendezvous);

/// How a generation of an elastic job differs from an ordinary job.
struct GenerationStart {
  std::uint64_t number = 0;
  std::optional<int> device_rank{};  ///< See `Placement`. If unset, it is the local rank.
};

/// Collective. The same for one generation, whose ranks `launch` describes. `job` is new.
std::shared_ptr<Group> join_generation(std::shared_ptr<Job> job, const std::string& backend,
                                       Launch launch, const GenerationStart& generation,
                                       std::unique_ptr<Rendezvous> rendezvous);

/// A world for a process that is in no generation. Its getters answer from `placement` and
/// `backend`, and every call throws `refusal`.
std::shared_ptr<Group> make_idle_world(const Settings& settings, Placement placement,
                                       Backend backend, const Failure& refusal);

/// The settings on which all ranks of a job must agree, as text.
std::string shared_settings(const BackendChoice& choice, const Settings& settings);

}  // namespace cohort::detail
