#include "settings/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <variant>

#include "cohort/error.hpp"
#include "os/address.hpp"
#include "os/deadline.hpp"
#include "os/keepalive.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

// The kinds of setting that need more than the type of their field to be parsed.
struct Bounded {
  std::optional<int> Settings::* field;
  int lowest;
  int highest;
};

// master_addr: HOST, or HOST:PORT, which sets master_port too.
struct Master {};

// trace: a file's name, or on or off.
struct Trace {};

struct Entry {
  std::string_view name;
  std::variant<Bounded, Master, Trace, std::optional<std::string> Settings::*, Seconds Settings::*,
               bool Settings::*, Log Settings::*>
      field;
};

// docs/settings.md describes each one; a test keeps the two in step.
constexpr std::array table{
    Entry{"nproc_per_node", Bounded{&Settings::nproc_per_node, 1, 1024}},
    Entry{"nnodes", Bounded{&Settings::nnodes, 1, rank_limit}},
    Entry{"node_rank", Bounded{&Settings::node_rank, 0, rank_limit - 1}},
    Entry{"master_port", Bounded{&Settings::master_port, 1, 65535}},
    Entry{"master_addr", Master{}},
    Entry{"init_method", &Settings::init_method},
    Entry{"timeout", &Settings::timeout},
    Entry{"startup_timeout", &Settings::startup_timeout},
    Entry{"node_timeout", &Settings::node_timeout},
    Entry{"stall_warning", &Settings::stall_warning},
    Entry{"grace", &Settings::grace},
    Entry{"stop_grace", &Settings::stop_grace},
    Entry{"checks", &Settings::checks},
    Entry{"force_fallbacks", &Settings::force_fallbacks},
    Entry{"backend", &Settings::backend},
    Entry{"plugin_path", &Settings::plugin_path},
    Entry{"interface", &Settings::interface},
    Entry{"token", &Settings::token},
    Entry{"trace", Trace{}},
    Entry{"summary", &Settings::summary},
    Entry{"log", &Settings::log},
};

std::optional<double> seconds_per_unit(const std::string& unit) {
  constexpr std::array<std::pair<std::string_view, double>, 5> units{{
      {",ms,msec,millisecond,milliseconds,", 1e-3},
      {",,s,sec,secs,second,seconds,", 1},
      {",m,min,mins,minute,minutes,", 60},
      {",h,hr,hrs,hour,hours,", 3600},
      {",d,day,days,", 86400},
  }};
  for (const auto& [spellings, seconds] : units) {
    if (unit.find(',') == unit.npos && spellings.find(',' + unit + ',') != unit.npos)
      return seconds;
  }
  return std::nullopt;
}

// Parses `text` into the field that it visits. `source` is the option or variable to blame.
struct Assign {
  Settings& settings;
  const std::string& source;
  const std::string& text;

  [[noreturn]] void refuse(std::string_view expected) const {
    throw Error(fmt::format("{} is {}, but must be {}", source, quote(text), expected));
  }

  void operator()(Bounded bounded) const {
    settings.*bounded.field = parse_bounded(source, text, bounded.lowest, bounded.highest);
  }

  void operator()(std::optional<std::string> Settings::* field) const {
    if (!text.empty()) settings.*field = text;
  }

  void operator()(Master /*master*/) const {
    if (text.empty()) return;
    const HostAndPort master = parse_address(source, text);
    settings.master_addr = master.host;
    if (!master.port) return;
    if (settings.master_port.value_or(*master.port) != master.port) {
      refuse(fmt::format("a host alone, since master_port is {}", *settings.master_port));
    }
    settings.master_port =
        parse_bounded(source + "'s port", std::to_string(*master.port), 1, 65535);
  }

  void operator()(Trace /*trace*/) const {
    const auto on =
        lowercase(text) == "none" || lowercase(text) == "null" ? false : parse_switch(text);
    if (!text.empty() && on != false) settings.trace = on ? "cohort-trace.json" : expand_home(text);
  }

  void operator()(Seconds Settings::* field) const {
    double number = 0;
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, number);
    const auto unit = seconds_per_unit(lowercase(cleaned(std::string_view(parsed.ptr, end))));
    if (parsed.ec != std::errc() || !unit || !(number > 0)) {
      refuse("a positive time, such as 90, 500ms, 10m or 2h");
    }
    settings.*field = std::min(Seconds(number * *unit), forever);
  }

  void operator()(bool Settings::* field) const {
    const auto on = parse_switch(text);
    if (!on) refuse("on or off");
    settings.*field = *on;
  }

  void operator()(Log Settings::* field) const {
    const std::string level = lowercase(text);
    if (level == "error") {
      (settings.*field).level = COHORT_LOG_ERROR;
    } else if (level == "debug") {
      (settings.*field).level = COHORT_LOG_DEBUG;
    } else if (level != "warning" && level != "warn") {
      refuse("error, warning or debug");
    }
  }
};

std::map<std::string, std::string> as_text(const Options& options) {
  std::map<std::string, std::string> given = options.settings;
  const auto add = [&](const char* name, const auto& value) {
    if (value) given[name] = fmt::format("{}", *value);
  };
  add("nproc_per_node", options.nproc_per_node);
  add("nnodes", options.nnodes);
  add("node_rank", options.node_rank);
  add("master_addr", options.master_addr);
  add("master_port", options.master_port);
  add("init_method", options.init_method);
  if (options.timeout) add("timeout", std::optional(options.timeout->count()));
  return given;
}

}  // namespace

Settings resolve_settings(const Options& options, const Environment& environment) {
  Settings settings;
  settings.given = as_text(options);
  for (const Entry& entry : table) {
    const std::string name(entry.name);
    std::string source = name;
    if (!settings.given.contains(name)) {
      source = variable_of(name);
      const auto value = lookup(environment, source);
      if (!value || (value->starts_with("tcp://") && describes_a_service(source, environment)))
        continue;
      settings.given[name] = *value;
    }
    std::visit(Assign{settings, source, cleaned(settings.given[name])}, entry.field);
  }
  if (!settings.given.contains("startup_timeout")) settings.startup_timeout = settings.timeout;
  if (settings.node_timeout < Keepalive::least_limit) {
    throw Error(
        fmt::format("node_timeout is {}, but must be at least {}, since nodes are probed "
                    "once a second",
                    name_duration(settings.node_timeout), name_duration(Keepalive::least_limit)));
  }
  if (settings.node_rank.value_or(0) >= settings.nnodes.value_or(1)) {
    throw Error(fmt::format("node_rank is {}, but must be below nnodes, which is {}",
                            *settings.node_rank, settings.nnodes.value_or(1)));
  }
  return settings;
}

std::map<std::string, std::string> backend_settings(const Settings& settings,
                                                    const std::vector<std::string>& names,
                                                    const Environment& environment) {
  std::vector<std::string> known = setting_names();
  known.insert(known.end(), names.begin(), names.end());
  for (const auto& [name, value] : settings.given) {
    if (std::ranges::count(known, name) == 0) {
      throw Error(fmt::format("unknown setting {}{}", quote(name), suggest(name, known)));
    }
  }
  std::map<std::string, std::string> values;
  for (const std::string& name : names) {
    if (const auto option = settings.given.find(name); option != settings.given.end()) {
      values.insert(*option);
    } else if (const auto variable = lookup(environment, variable_of(name))) {
      values[name] = *variable;
    }
  }
  return values;
}

bool describes_a_service(const std::string& variable, const Environment& environment) {
  const std::size_t end = std::min(variable.find("_PORT"), variable.find("_SERVICE_"));
  return end != std::string::npos &&
         environment.contains(variable.substr(0, end) + "_SERVICE_HOST");
}

std::vector<std::string> setting_names() {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const Entry& entry : table) names.emplace_back(entry.name);
  return names;
}

std::string variable_of(const std::string& setting) { return "COHORT_" + uppercase(setting); }

}  // namespace cohort::detail
