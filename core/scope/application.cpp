#include "scope/application.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <thread>

#include "control/supervisor_link.hpp"
#include "launch/interfaces.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// A node's kernel and a running process answer within milliseconds, so this only has to be well
// above what a loaded machine or network can add.
Seconds silence_for(const Settings& settings) {
  return std::clamp<Seconds>(std::min(settings.timeout, settings.node_timeout) / 2, 1s, 10s);
}

bool is_own_address(const std::string& host) try {
  listen_on({host, 0});
  return true;
} catch (const Error&) {
  return false;
}

Endpoint new_private_socket() { return Endpoint::private_socket("cohort-" + random_token()); }

std::unique_ptr<Rendezvous> rendezvous_of(const Settings& settings, const Launch& launch) {
  if (const auto& door = launch.elastic.door)
    return make_fixed_rendezvous(*door, !is_loopback(door->host) || door->host == "localhost");
  // A process that no launcher has started, and that has no address, cannot be found by others.
  if (launch.world_size == 1 && launch.launcher != "cohort" && !launch.master_addr)
    return make_fixed_rendezvous(new_private_socket(), false);
  // Other nodes may yet join a job of plain variables whose master has a public address.
  Launch open = launch;
  if (launch.launcher == "env" && !is_loopback(launch.master_addr.value_or("localhost")))
    open.one_node = false;
  return make_rendezvous(open, settings, current_environment(), nullptr, false);
}

}  // namespace

bool is_elastic(const Settings& settings, const Launch& launch) {
  if (settings.min_ranks > launch.world_size && !launch.elastic.is_newcomer && !launch.join_error) {
    throw Error(fmt::format("min_ranks is {}, but the job starts with only {} rank{}",
                            settings.min_ranks.value(), launch.world_size,
                            launch.world_size == 1 ? "" : "s"));
  }
  if (settings.min_ranks || launch.elastic.door) return true;
  if (settings.replace_ranks == 0) return false;
  throw Error(fmt::format(
      "replace_ranks is {}, but only an elastic job can replace a rank; set min_ranks too",
      settings.replace_ranks));
}

std::string name_node(const Launch& launch) {
  if (launch.elastic.door) return host_name() + ' ' + launch.elastic.node;
  return launch.node_rank ? fmt::format("{} {}", host_name(), *launch.node_rank) : host_name();
}

Doorway::Doorway(const Settings& settings, const Launch& launch)
    : settings_(settings), launch_(launch), rendezvous_(rendezvous_of(settings, launch)) {}

std::string Doorway::describe() const { return rendezvous_->describe(); }

bool Doorway::is_only_way() const {
  return rendezvous_->fixed_listener() && launch_.elastic.contacts.empty();
}

// Where the address is not fixed, the first rank 0 chooses it, and only that process listens there.
Endpoint Doorway::locate(Deadline deadline, Fd& open_door) {
  if (rendezvous_->fixed_listener() || launch_.rank != 0 || launch_.elastic.is_newcomer)
    return rendezvous_->locate(deadline);
  open_door = rendezvous_->listen(deadline);
  const Endpoint bound = local_endpoint(open_door.get());
  return bound.is_private ? bound : Endpoint{"127.0.0.1", bound.port};
}

bool Doorway::has_moved(Deadline deadline) {
  return launch_.rank != 0 && !rendezvous_->fixed_listener() &&
         rendezvous_->locate(deadline) != located_;
}

// A pod's name may come into being only after its peers have started.
std::string Doorway::resolve(Deadline deadline) const {
  for (Deadline warning_at = deadline_in(settings_.stall_warning);;) {
    std::string reason;
    if (auto address = numeric_address(located_.host, reason)) return std::move(*address);
    const auto text = [&](const char* state, Seconds time) {
      return fmt::format("start-up {} {}, waiting for rank 0 {}: {}", state, name_duration(time),
                         describe(), reason);
    };
    if (Clock::now() >= deadline)
      throw TimeoutError(text("timed out after", settings_.startup_timeout), 0);
    if (Clock::now() >= warning_at) {
      settings_.log.warning(text("is stalled after", settings_.stall_warning));
      warning_at = Deadline::max();
    }
    std::this_thread::sleep_for(250ms);
  }
}

membership::Config Doorway::describe_process(std::string terms) const {
  const ElasticLaunch& elastic = launch_.elastic;
  membership::Config config;
  membership::Process& self = config.self;
  self.id = stable_hash(random_token()) | 1U;
  self.hostname = host_name();
  self.node = name_node(launch_);
  if (SupervisorLink::find())
    self.spare = std::max(settings_.replace_ranks - elastic.replacements, 0);
  self.is_replacement = elastic.replacements != 0;
  config.contacts = elastic.contacts;
  config.launch_rank = elastic.is_newcomer ? -1 : launch_.rank;
  config.launch_size = launch_.world_size;
  // It needs no other rank, so it would found a second job beside the one that it has left.
  config.listens_first =
      launch_.launcher == "env" && launch_.world_size == 1 && launch_.master_addr;
  config.min_ranks = settings_.min_ranks.value_or(std::min(elastic.min_ranks, launch_.world_size));
  config.max_nodes = elastic.max_nodes;
  config.terms = std::move(terms);
  config.silence = to_nanoseconds(silence_for(settings_));
  config.patience = to_nanoseconds(settings_.node_timeout);
  config.long_patience =
      to_nanoseconds(std::max(settings_.startup_timeout, settings_.node_timeout));
  return config;
}

ApplicationSetup Doorway::prepare(std::string terms, Deadline deadline) {
  ApplicationSetup setup{
      describe_process(std::move(terms)), {admission_token(launch_, settings_), {}, {}}, {}};
  membership::Config& config = setup.config;
  membership::Agent::Network& network = setup.network;
  config.door = located_ = locate(deadline, network.open_door);
  std::optional<Endpoint> door_listener = rendezvous_->fixed_listener();
  config.is_door_fixed = door_listener.has_value();
  if (config.door.is_private) {
    network.listener = listen_on(config.self.address = new_private_socket());
    setup.server_listener = listen_on(config.self.server = new_private_socket());
    network.door_listener = door_listener;
    return setup;
  }

  config.door.host = network.door_host = resolve(deadline);
  const bool is_on_loopback = door_listener && !door_listener->host.empty();
  if (is_on_loopback) door_listener->host = network.door_host;
  if (config.launch_rank == 0 || is_own_address(network.door_host))
    network.door_listener = door_listener;
  // This host may know itself by a loopback address, so it leaves the choice to its peers.
  std::string host = address_toward(network.door_host).value_or("127.0.0.1");
  if (is_loopback(host)) host.clear();
  const auto listen = [&](Endpoint& address) {
    Fd listener = listen_on({is_on_loopback ? network.door_host : "", 0});
    address = {host, local_endpoint(listener.get()).port};
    return listener;
  };
  network.listener = listen(config.self.address);
  setup.server_listener = listen(config.self.server);
  return setup;
}

}  // namespace cohort::detail
