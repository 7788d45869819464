#include "settings/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <variant>

#include "cohort/error.hpp"
#include "net/keepalive.hpp"
#include "util/deadline.hpp"
#include "util/text.hpp"

namespace cohort::detail {
namespace {

struct Bounded {
  std::optional<int> Settings::* field;
  int lowest;
  int highest;
};

struct Entry {
  std::string_view name;
  std::variant<Bounded, std::optional<std::string> Settings::*, Seconds Settings::*,
               bool Settings::*, Log Settings::*>
      field;
};

// docs/settings.md describes each one; a test keeps the two in step.
constexpr std::array table{
    Entry{"nproc_per_node", Bounded{&Settings::nproc_per_node, 1, 1024}},
    Entry{"nnodes", Bounded{&Settings::nnodes, 1, rank_limit}},
    Entry{"node_rank", Bounded{&Settings::node_rank, 0, rank_limit - 1}},
    Entry{"master_addr", &Settings::master_addr},
    Entry{"master_port", Bounded{&Settings::master_port, 1, 65535}},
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
    Entry{"trace", &Settings::trace},
    Entry{"summary", &Settings::summary},
    Entry{"log", &Settings::log},
};

// Parses `text` into the field that it visits. `source` is the option or variable to blame.
struct Assign {
  Settings& settings;
  const std::string& source;
  const std::string& text;

  [[noreturn]] void refuse(std::string_view expected) const {
    throw Error(fmt::format("{} is {}, but must be {}", source, quote(text), expected));
  }

  [[nodiscard]] bool is_one_of(std::initializer_list<std::string_view> words) const {
    std::string lower = text;
    for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    return std::find(words.begin(), words.end(), lower) != words.end();
  }

  void operator()(Bounded bounded) const {
    settings.*bounded.field = parse_bounded(source, text, bounded.lowest, bounded.highest);
  }

  void operator()(std::optional<std::string> Settings::* field) const {
    if (!text.empty()) settings.*field = text;
  }

  void operator()(Seconds Settings::* field) const {
    static const std::map<std::string_view, double> units{{"", 1},   {"s", 1},    {"ms", 1e-3},
                                                          {"m", 60}, {"min", 60}, {"h", 3600}};
    double number = 0;
    const char* end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data(), end, number);
    const auto unit = units.find(std::string_view(parsed.ptr, end));
    if (parsed.ec != std::errc() || unit == units.end() || !(number > 0)) {
      refuse("a positive time, such as 90, 500ms, 10m or 2h");
    }
    settings.*field = std::min(Seconds(number * unit->second), forever);
  }

  void operator()(bool Settings::* field) const {
    settings.*field = is_one_of({"1", "on", "true", "yes"});
    if (!(settings.*field) && !is_one_of({"0", "off", "false", "no"})) refuse("on or off");
  }

  void operator()(Log Settings::* field) const {
    if (!is_one_of({"error", "warning", "debug"})) refuse("error, warning or debug");
    if (is_one_of({"error"})) (settings.*field).level = COHORT_LOG_ERROR;
    if (is_one_of({"debug"})) (settings.*field).level = COHORT_LOG_DEBUG;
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
      if (!value) continue;
      settings.given[name] = *value;
    }
    std::visit(Assign{settings, source, settings.given[name]}, entry.field);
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
    if (std::find(known.begin(), known.end(), name) == known.end()) {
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

// Other variables that start with COHORT_ may be a plugin's, so only near misses are suspect.
void warn_of_misspelt_variables(const Environment& environment, const Log& log) {
  std::vector<std::string> known;
  known.reserve(table.size());
  for (const Entry& entry : table) known.push_back(variable_of(std::string(entry.name)));
  for (const auto& [name, value] : environment) {
    if (!name.starts_with("COHORT_") || std::count(known.begin(), known.end(), name) != 0) continue;
    if (const std::string hint = suggest(name, known); !hint.empty())
      log.warning(fmt::format("the variable {} is not one of cohort's{}", quote(name), hint));
  }
}

std::vector<std::string> setting_names() {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const Entry& entry : table) names.emplace_back(entry.name);
  return names;
}

std::string variable_of(const std::string& setting) {
  std::string variable = "COHORT_" + setting;
  for (char& c : variable) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return variable;
}

}  // namespace cohort::detail
