#include "info/info.hpp"

#include <fmt/format.h>

#include <cstdio>
#include <memory>
#include <nlohmann/json.hpp>

#include "cohort/error.hpp"
#include "cohort/info.hpp"
#include "launch/interfaces.hpp"
#include "launch/rendezvous.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

namespace cohort::cli {
namespace {

using namespace detail;
using Json = nlohmann::ordered_json;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

// Where the data would flow. Nothing if only the rendezvous itself can tell.
std::optional<Interface> data_interface(const Launch& launch, const Settings& settings,
                                        const Environment& environment) {
  const bool one_node = launch.one_node || launch.world_size == 1;
  auto server = launch.master_addr;
  if (!server && launch.horovod_store) server = launch.horovod_store->host;
  const auto toward = server && !one_node ? address_toward(*server) : std::nullopt;
  const std::vector<Interface> interfaces = list_interfaces();
  if (!one_node && !toward) return chosen_interface(settings, environment, interfaces, "");
  const std::string address = data_address(settings, environment, one_node, toward.value_or(""));
  for (const Interface& interface : interfaces) {
    if (interface.address == address) return interface;
  }
  return Interface{"", address};
}

Json gather_facts() {
  const Environment environment = current_environment();
  const Settings settings = resolve_settings({}, environment);
  Launch launch = apply_settings(current_launch(), settings);
  if (launch.join_error) launch.warnings.push_back(*launch.join_error);
  for (const auto& [name, hint] : misspelt_variables(environment)) {
    launch.warnings.push_back(
        fmt::format("the variable {} is no setting of core{}", quote(name), hint));
  }

  // What would stop a job is worth showing beside the rest, not instead of it.
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const Error&) {
      launch.warnings.push_back(text_of(std::current_exception()));
    }
  };
  std::optional<std::string> rendezvous;
  std::optional<Interface> interface;
  if (launch.world_size > 1 && !launch.join_error) {
    const BroadcastText unused = [](const std::string& text) { return text; };
    attempt([&] {
      rendezvous = make_rendezvous(launch, settings, environment, unused, false)->describe();
    });
  }
  attempt([&] { interface = data_interface(launch, settings, environment); });

  Json facts;
  facts["version"] = version();
  facts["hostname"] = hostname();
  facts["launcher"] = launch.launcher;
  facts["reason"] = launch.reason;
  facts["rank"] = launch.rank;
  facts["world_size"] = launch.knows_size ? Json(launch.world_size) : Json();
  facts["local_rank"] = or_null(launch.local_rank);
  facts["local_size"] = or_null(launch.local_size);
  facts["node_rank"] = or_null(launch.node_rank);
  facts["nnodes"] = or_null(launch.nnodes);
  facts["master_addr"] = or_null(launch.master_addr);
  facts["master_port"] = or_null(launch.master_port);
  facts["rendezvous"] = or_null(rendezvous);
  facts["interface"] = interface ? Json(interface->name) : Json();
  facts["address"] = interface ? Json(interface->address) : Json();
  facts["warnings"] = launch.warnings;
  facts["backends"] = Json::array();
  for (const BackendInfo& backend : describe_backends()) {
    const auto text = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
    Json& entry = facts["backends"].emplace_back();
    entry["name"] = backend.name;
    entry["available"] = backend.problem.empty();
    entry["path"] = text(backend.path);
    entry["version"] = text(backend.version);
    entry["problem"] = text(backend.problem);
  }
  return facts;
}

std::string as_text(const Json& facts) {
  const auto plain = [](const Json& value) {
    if (value.is_null()) return std::string("-");
    return value.is_string() ? value.get<std::string>() : value.dump();
  };
  std::string text;
  for (const auto& [name, value] : facts.items()) {
    if (!value.is_array()) text += fmt::format("{:<13}{}\n", name, plain(value));
  }
  for (const Json& warning : facts["warnings"]) {
    text += fmt::format("{:<13}{}\n", "warning", plain(warning));
  }
  text += "backends\n";
  for (const Json& backend : facts["backends"]) {
    std::vector<std::string> parts{
        backend["available"].get<bool>() ? "ready" : "cannot run: " + plain(backend["problem"])};
    if (!backend["version"].is_null()) parts.push_back(plain(backend["version"]));
    parts.push_back(backend["path"].is_null() ? "built in" : plain(backend["path"]));
    text += fmt::format("  {:<10} {}\n", plain(backend["name"]), join(parts, "; "));
  }
  return text;
}

int show(bool as_json) {
  const Json facts = gather_facts();
  // One line and one write, so that the ranks of a job do not mix theirs.
  const std::string text =
      as_json ? facts.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n' : as_text(facts);
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) throw_errno("cannot print");
  return 0;
}

}  // namespace

Command info_command() {
  auto as_json = std::make_shared<bool>(false);
  return {.name = "info",
          .help = "Show the launcher, the network address and the backends that a job would find",
          .arguments = {{"--json", as_json.get(), "Print one line of JSON"}},
          .run = [as_json] { return show(*as_json); }};
}

}  // namespace cohort::cli
