#include "settings/settings.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <utility>

#include "cohort/error.hpp"
#include "os/address.hpp"
#include "os/deadline.hpp"
#include "os/keepalive.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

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

// A setting's value. `source` is the option or variable to blame.
struct Given {
  std::string source;
  std::string text;

  [[noreturn]] void refuse(std::string_view expected) const {
    throw Error(fmt::format("{} is {}, but must be {}", source, quote(text), expected));
  }
};

template <auto field, int lowest, int highest>
void set_number(Settings& settings, const Given& given) {
  settings.*field = parse_bounded(given.source, given.text, lowest, highest);
}

template <auto field>
void set_text(Settings& settings, const Given& given) {
  if (!given.text.empty()) settings.*field = given.text;
}

template <auto field>
void set_time(Settings& settings, const Given& given) {
  settings.*field = parse_time(given.source, given.text);
}

template <auto field>
void set_flag(Settings& settings, const Given& given) {
  const auto on = parse_switch(given.text);
  if (!on) given.refuse("on or off");
  settings.*field = *on;
}

// HOST, or HOST:PORT, which sets master_port too.
void set_master(Settings& settings, const Given& given) {
  if (given.text.empty()) return;
  const auto [host, port] = parse_address(given.source, given.text);
  settings.master_addr = host;
  if (!port) return;
  if (settings.master_port.value_or(*port) != port) {
    given.refuse(fmt::format("a host alone, since master_port is {}", *settings.master_port));
  }
  settings.master_port = parse_bounded(given.source + "'s port", std::to_string(*port), 1, 65535);
}

// A file's name, or on or off.
void set_trace(Settings& settings, const Given& given) {
  const std::string word = lowercase(given.text);
  const auto on = parse_switch(word);
  if (word.empty() || word == "none" || word == "null" || on == false) return;
  settings.trace = on ? "cohort-trace.json" : expand_home(given.text);
}

// "1", "0,2,4", "[0, 2]", "0 2" or "cuda:1".
void set_device_ids(Settings& settings, const Given& given) {
  std::string text = given.text;
  if (lowercase(text) == "auto") return;
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::ranges::replace(text, ' ', ',');
  for (const std::string& entry : split(text, ',')) {
    const std::size_t colon = entry.find(':');
    const bool names_kind =
        colon != entry.npos && std::isalpha(static_cast<unsigned char>(entry[0])) != 0;
    const auto ordinal = parse_integer(names_kind ? entry.substr(colon + 1) : entry);
    if (!ordinal || *ordinal < 0 || *ordinal > 4095)
      given.refuse("a device's ordinal, or a list with one for each local rank, such as 0,2");
    settings.device_ids.push_back(static_cast<int>(*ordinal));
  }
}

// Also the words of mpirun's --bind-to and srun's --cpu-bind that mean the same. "node" is not one:
// it is a NUMA node to some tools, and the whole machine here.
void set_bind(Settings& settings, const Given& given) {
  std::string word = lowercase(given.text);
  std::erase_if(word, [](char letter) { return letter == '-' || letter == '_' || letter == ' '; });
  const auto is_any_of = [&](std::initializer_list<std::string_view> words) {
    return std::ranges::count(words, word) != 0;
  };
  const auto on = parse_switch(given.text);
  if (on == true || is_any_of({"core", "cores"})) {
    settings.bind = Bind::cores;
  } else if (is_any_of({"numa", "numanode", "numanodes", "ldom", "ldoms"})) {
    settings.bind = Bind::numa;
  } else if (on != false && word != "none" && !given.text.empty()) {
    given.refuse(
        "none, cores (its own cores for each rank) or numa (all CPUs of the rank's NUMA node)");
  }
}

void set_host_backend(Settings& settings, const Given& given) {
  if (given.text.empty()) return;
  const bool is_path = given.text.find('/') != std::string::npos;
  const std::string name = is_path ? given.text : lowercase(given.text);
  if (name != "auto") settings.host_backend = name;
}

void set_log(Settings& settings, const Given& given) {
  const std::string level = lowercase(given.text);
  if (level == "warning" || level == "warn") return;
  if (level != "error" && level != "debug") given.refuse("error, warning or debug");
  settings.log.level = level == "error" ? COHORT_LOG_ERROR : COHORT_LOG_DEBUG;
}

struct Entry {
  const char* name;
  void (*set)(Settings&, const Given&);
};

// docs/settings.md describes each one; a test keeps the two in step.
constexpr std::array table{
    Entry{"nproc_per_node", set_number<&Settings::nproc_per_node, 1, 1024>},
    Entry{"nnodes", set_number<&Settings::nnodes, 1, rank_limit>},
    Entry{"node_rank", set_number<&Settings::node_rank, 0, rank_limit - 1>},
    Entry{"master_port", set_number<&Settings::master_port, 1, 65535>},
    Entry{"master_addr", set_master},
    Entry{"init_method", set_text<&Settings::init_method>},
    Entry{"min_ranks", set_number<&Settings::min_ranks, 1, rank_limit>},
    Entry{"replace_ranks", set_number<&Settings::replace_ranks, 0, 1'000'000'000>},
    Entry{"timeout", set_time<&Settings::timeout>},
    Entry{"startup_timeout", set_time<&Settings::startup_timeout>},
    Entry{"node_timeout", set_time<&Settings::node_timeout>},
    Entry{"stall_warning", set_time<&Settings::stall_warning>},
    Entry{"grace", set_time<&Settings::grace>},
    Entry{"stop_grace", set_time<&Settings::stop_grace>},
    Entry{"abort_timeout", set_time<&Settings::abort_timeout>},
    Entry{"checks", set_flag<&Settings::checks>},
    Entry{"force_fallbacks", set_flag<&Settings::force_fallbacks>},
    Entry{"backend", set_text<&Settings::backend>},
    Entry{"host_backend", set_host_backend},
    Entry{"device_ids", set_device_ids},
    Entry{"bind", set_bind},
    Entry{"plugin_path", set_text<&Settings::plugin_path>},
    Entry{"interface", set_text<&Settings::interface>},
    Entry{"token", set_text<&Settings::token>},
    Entry{"trace", set_trace},
    Entry{"summary", set_flag<&Settings::summary>},
    Entry{"log", set_log},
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

Seconds parse_time(const std::string& source, const std::string& text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  const auto unit = seconds_per_unit(lowercase(cleaned(std::string_view(parsed.ptr, end))));
  if (parsed.ec != std::errc() || !unit || !(number > 0)) {
    Given{source, text}.refuse("a positive time, such as 90, 500ms, 10m or 2h");
  }
  return std::min(Seconds(number * *unit), forever);
}

std::optional<int> Settings::device_of(int local_rank) const {
  if (device_ids.empty()) return std::nullopt;
  if (device_ids.size() == 1) return device_ids.front();
  if (std::cmp_less(local_rank, device_ids.size())) return device_ids[local_rank];
  throw Error(fmt::format("the setting device_ids lists {} devices, so local rank {} has none",
                          device_ids.size(), local_rank));
}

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
    entry.set(settings, {source, cleaned(settings.given[name])});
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
  std::vector<std::string> names(table.size());
  std::ranges::transform(table, names.begin(), &Entry::name);
  return names;
}

std::string variable_of(const std::string& setting) { return "COHORT_" + uppercase(setting); }

}  // namespace cohort::detail
