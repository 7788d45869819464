#include "spelling.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "os/text.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

struct Option {
  std::string last_name;
  bool takes_value = false;
  std::string refusal{};
};

// Under each of their names.
using KnownOptions = std::map<std::string, Option>;

KnownOptions options_of(const Command& command) {
  KnownOptions options{{"-h", {"--help"}}, {"--help", {"--help"}}};
  const auto add = [&](const std::string& list, bool takes_value, const std::string& refusal) {
    const std::vector<std::string> names = split(list, ',');
    for (const std::string& name : names) options[name] = {names.back(), takes_value, refusal};
  };
  for (const Argument& argument : command.arguments) {
    if (argument.names[0] == '-')
      add(argument.names, !std::holds_alternative<bool*>(argument.target), "");
  }
  for (const auto& [names, instead] : command.refused) add(names, false, instead);
  return options;
}

const Option& find_option(const KnownOptions& options, const std::string& typed) {
  std::string name = typed;
  std::ranges::replace(name, '_', '-');
  if (options.contains(name)) return options.at(name);
  std::vector<std::string> all;
  std::set<std::string> longer;
  for (const auto& [candidate, option] : options) {
    all.push_back(candidate);
    if (candidate.starts_with(name) && name.starts_with("--")) longer.insert(option.last_name);
  }
  if (longer.size() == 1) return options.at(*longer.begin());
  if (longer.empty()) {
    throw UsageError(fmt::format("there is no option {}{}", quote(typed),
                                 name.size() > 4 ? suggest(name, all) : "; see --help"));
  }
  throw UsageError(
      fmt::format("{} could be {}", quote(typed), join({longer.begin(), longer.end()}, " or ")));
}

// --name=value, and -n4 or -np4. Without a value the whole word is the name.
std::pair<std::string, std::optional<std::string>> split_option(const KnownOptions& options,
                                                                const std::string& word) {
  if (const auto equals = word.find('='); equals != word.npos) {
    return {word.substr(0, equals), word.substr(equals + 1)};
  }
  for (const std::size_t length : {3, 2}) {
    const auto short_option = options.find(word.substr(0, length));
    if (word.size() > length && word[1] != '-' && !options.contains(word) &&
        short_option != options.end() && short_option->second.takes_value) {
      return {short_option->first, word.substr(length)};
    }
  }
  return {word, std::nullopt};
}

}  // namespace

std::vector<std::string> spell_out(const Command& command, const std::vector<std::string>& words) {
  const KnownOptions options = options_of(command);
  std::vector<std::string> spelt{words.front()};
  auto next = words.begin() + 1;
  for (; next != words.end() && *next != "--"; ++next) {
    const std::string word = cleaned(*next);
    if (word.size() < 2 || word[0] != '-' ||
        std::isdigit(static_cast<unsigned char>(word[1])) != 0) {
      if (command.program != nullptr) break;
      if (!word.empty()) spelt.push_back(*next);
      continue;
    }
    auto [name, value] = split_option(options, word);
    const Option& option = find_option(options, name);
    if (!option.refusal.empty()) {
      throw UsageError(
          fmt::format("`cohort {}` has no {}; {}", command.name, name, option.refusal));
    }
    if (!option.takes_value) {
      spelt.push_back(option.last_name + (value ? "=" + *value : ""));
      continue;
    }
    if (!value && (next + 1 == words.end() || next[1].starts_with("--"))) {
      throw UsageError(fmt::format("{} needs a value", name));
    }
    spelt.insert(spelt.end(), {option.last_name, value ? *value : *++next});
  }
  if (command.program == nullptr) {
    spelt.insert(spelt.end(), next, words.end());
  } else {
    command.program->assign(next != words.end() && *next == "--" ? next + 1 : next, words.end());
  }
  return spelt;
}

}  // namespace cohort::cli
