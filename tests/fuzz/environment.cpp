// The input is an environment, as lines of NAME=VALUE.
#include "cohort/error.hpp"
#include "fuzz.hpp"
#include "launch/interfaces.hpp"
#include "launch/launch.hpp"
#include "launch/rendezvous.hpp"
#include "os/text.hpp"

using namespace cohort::detail;

namespace {

void require_sound(const Launch& launch) {
  require(launch.rank >= 0 && launch.rank < launch.world_size, "the rank is in the world");
  require(launch.world_size <= rank_limit, "the world is limited");
  const int local_size = launch.local_size.value_or(launch.world_size);
  require(local_size >= 1 && local_size <= launch.world_size, "the node is in the world");
  require(launch.local_rank.value_or(0) < local_size, "the local rank is on the node");
  require(launch.master_port.value_or(1) >= 1 && launch.master_port.value_or(1) <= 65535,
          "the port is one");
  require(launch.launcher != "none" || launch.world_size == 1, "only a launcher makes ranks");
}

}  // namespace

void fuzz(std::string_view input) {
  Environment environment;
  for (const std::string& line : split(input, '\n')) {
    environment[line.substr(0, line.find('='))] = line.substr(line.find('=') + 1);
  }

  Environment worker = worker_environment({2, 3, 1, "head", 1, "job"}, 1, environment);
  worker.insert(environment.begin(), environment.end());
  const Launch own = detect_launch(worker);
  require(own.launcher == "cohort" && own.rank == 3, "cohort's workers ignore what lies beneath");

  try {
    const Launch detected = detect_launch(environment);
    require_sound(detected);
    const Settings settings = resolve_settings({}, environment);
    const Launch launch = apply_settings(detected, settings);
    require_sound(launch);
    // Making the meeting does not communicate.
    const BroadcastText share = [](const std::string& text) { return text; };
    require(!make_rendezvous(launch, settings, environment, share, false)->describe().empty(),
            "a meeting can be described");
    chosen_interface(settings, environment, {{"lo", "127.0.0.1"}, {"eth0", "fd00::1"}}, "");
  } catch (const cohort::Error& error) {
    require(std::string_view(error.what()).size() < 2000, "an error stays short");
  }
}
