#include "cohort/detail/embedding.hpp"

#include "os/threads.hpp"
#include "scope/scope.hpp"
#include "spawn/spawn.hpp"

namespace cohort::detail {

void set_passive_threads(const std::vector<int>& ids) {
  exempt_from_survey({ids.begin(), ids.end()});
}

void set_worker_command(std::vector<std::string> command) {
  chosen_worker_command() = std::move(command);
}

std::optional<std::pair<int, int>> launched_as() {
  const Launch launch = current_launch();
  if (launch.launcher == "none") return std::nullopt;
  return std::pair(launch.rank, launch.knows_size ? launch.world_size : 0);
}

std::string node_address() { return Access::group(current_communicator()).job().placement.address; }

bool has_call_in_progress() {
  const std::shared_ptr<Scope> scope = current_scope();
  return scope != nullptr && scope->world().job().watchdog.has_call_in_progress();
}

}  // namespace cohort::detail
