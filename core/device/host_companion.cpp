#include "device/host_companion.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "cohort/error.hpp"
#include "control/store_client.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

Backend backend_on_store() { return {"store", "", store_plugin()}; }

// Collective. The backend if every rank can run it.
std::optional<Backend> load_on_all_ranks(const std::string& name, const BackendInstance& served) {
  const PluginServices& services = served.services();
  std::optional<Backend> backend;
  try {
    backend = load_backend(name, services.settings);
  } catch (const Error&) {
    services.settings.log.debug("no host backend: " + text_of(std::current_exception()));
  }
  const Topology& topology = served.topology();
  const std::string verdict =
      StoreClient(services.control)
          .fold(fmt::format("{}/has/{}", topology.id, name), topology.rank, topology.size(),
                backend ? "yes" : "no", [](std::string& ours, const std::string& theirs) {
                  ours = std::min(ours, theirs);
                });
  return verdict == "yes" ? backend : std::nullopt;
}

// A path may hold a plus sign too.
bool is_combination(const std::string& name) {
  return name.find('+') != std::string::npos && name.find('/') == std::string::npos;
}

[[noreturn]] void refuse_host_backend(const std::string& name) {
  throw Error(
      fmt::format("host_backend is {}, but must name a backend for host memory that starts "
                  "from the control plane and has send and recv, such as shm or gloo{}",
                  quote(name), is_combination(name) ? ", and not a combination" : ""));
}

Backend load_named_host_backend(const std::string& name, const Settings& settings) {
  if (is_combination(name)) refuse_host_backend(name);
  try {
    return load_backend(name, settings);
  } catch (const Error&) {
    throw Error("the setting host_backend: " + text_of(std::current_exception()));
  }
}

}  // namespace

std::shared_ptr<const HostCompanion::Choice> HostCompanion::choose(const BackendInstance& served) {
  const PluginServices& services = served.services();
  const Topology& topology = served.topology();
  const std::string wanted = services.settings.host_backend.value_or("auto");
  if (wanted == "store")
    return std::make_shared<Choice>(Choice{backend_on_store(), backend_on_store()});
  std::optional<Backend> within_node;
  if (wanted == "auto") {
    within_node = load_on_all_ranks("shm", served);
  } else {
    within_node = load_named_host_backend(wanted, services.settings);
    if (within_node->has(COHORT_OWN_WORLD) || within_node->facts.accelerator != nullptr)
      refuse_host_backend(wanted);
  }
  const bool is_one_node = topology.node_count == 1;
  if (within_node && (is_one_node || !within_node->has(COHORT_ONE_NODE)))
    return std::make_shared<Choice>(Choice{*within_node, *within_node});

  const std::optional<Backend> gloo = load_on_all_ranks("gloo", served);
  if (!gloo && topology.rank == 0 && topology.size() > 1) {
    services.settings.log.warning(
        "not all ranks have the backend gloo, so host buffers and checks go through rank 0's "
        "store, which is slow; install it, or set host_backend to \"store\" to accept that");
  }
  const Backend across_nodes = gloo.value_or(backend_on_store());
  return std::make_shared<Choice>(Choice{within_node.value_or(across_nodes), across_nodes});
}

HostCompanion::HostCompanion(const BackendInstance& served, const HostCompanion* parent)
    : services_(served.services()), choice_(parent != nullptr ? parent->choice_ : choose(served)) {
  Topology topology = served.topology();
  topology.id += "/host";
  const bool inherits = parent != nullptr && parent->instance_->lets_members_make_groups() &&
                        parent->instance_->backend().name == backend_for(topology).name;
  instance_ = start(std::move(topology), inherits ? parent->instance_.get() : nullptr,
                    inherits ? served.parent_ranks() : std::vector<int>());
}

Backend HostCompanion::backend_for(const Topology& topology) const {
  if (topology.size() == 1) return {"serial", "", serial_plugin()};
  return topology.node_count == 1 ? choice_->within_node : choice_->across_nodes;
}

std::unique_ptr<BackendInstance> HostCompanion::start(Topology topology,
                                                      const BackendInstance* parent,
                                                      std::vector<int> parent_ranks) const {
  Backend backend = backend_for(topology);
  auto instance = std::make_unique<BackendInstance>(
      services_, std::move(backend), std::move(topology), parent, std::move(parent_ranks));
  instance->agree_on_capabilities();
  const Capabilities& can = instance->capabilities();
  if (can.has(COHORT_STREAM_ORDERED) ||
      (instance->topology().size() > 1 && can.support(Operation::send) == Support::unsupported)) {
    refuse_host_backend(instance->backend().name);
  }
  return instance;
}

const BackendInstance& HostCompanion::link(int source, int destination) {
  if (const std::lock_guard lock(mutex_); links_.contains({source, destination}))
    return *links_.at({source, destination});
  const Topology& all = instance_->topology();
  Topology pair = all.select(fmt::format("{}/link/{}/{}", all.id, source, destination),
                             {source, destination}, services_.placement);
  // The ends meet first, because a backend may limit its start to the scope's timeout, and the
  // transfer may have a longer one.
  StoreClient(services_.control)
      .fold(pair.id + "/met", pair.rank, 2, "",
            [](std::string& /*ours*/, const std::string& /*theirs*/) {});
  auto made = start(std::move(pair), nullptr, {});
  const std::lock_guard lock(mutex_);
  return *(links_[{source, destination}] = std::move(made));
}

bool HostCompanion::closes_together() {
  const std::lock_guard lock(mutex_);
  return instance_->capabilities().has(COHORT_CLOSES_TOGETHER) ||
         std::ranges::any_of(links_, [](const auto& entry) {
           return entry.second->capabilities().has(COHORT_CLOSES_TOGETHER);
         });
}

}  // namespace cohort::detail
