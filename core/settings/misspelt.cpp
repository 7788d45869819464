// Finds the COHORT_* variables that look like misspelt settings.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "os/text.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {
namespace {

// What other tools call a setting, by the first word after COHORT_.
constexpr std::array<std::pair<std::string_view, const char*>, 15> synonyms{{
    {"np", "nproc_per_node"},
    {"num", "nproc_per_node"},
    {"proc", "nproc_per_node"},
    {"processe", "nproc_per_node"},
    {"worker", "nproc_per_node"},
    {"world", "nproc_per_node"},
    {"debug", "log"},
    {"verbose", "log"},
    {"loglevel", "log"},
    {"ifname", "interface"},
    {"socket", "interface"},
    {"timeline", "trace"},
    {"affinity", "bind"},
    {"binding", "bind"},
    {"numa", "bind"},
}};

// Scripts keep paths in these, which are only by chance a letter or two from COHORT_BIND.
constexpr std::array<std::string_view, 2> names_of_paths{"COHORT_BIN", "COHORT_BUILD"};

// The words of a name, in the singular, so that NPROCS matches NPROC.
std::vector<std::string> words_of(std::string_view name) {
  std::vector<std::string> words = split(lowercase(name), '_');
  for (std::string& word : words) {
    if (word.ends_with('s')) word.pop_back();
  }
  return words;
}

// A synonym or else, among the settings that have the first of these words, the one with most.
std::optional<std::string> setting_with(const std::vector<std::string>& words) {
  for (const auto& [word, setting] : synonyms) {
    if (word == words.front()) return setting;
  }
  std::optional<std::string> best;
  std::pair<std::ptrdiff_t, std::ptrdiff_t> best_score;
  for (const std::string& setting : setting_names()) {
    const std::vector<std::string> own = words_of(setting);
    const auto has = [&](const std::string& word) { return std::ranges::count(own, word) != 0; };
    const std::pair score(std::ranges::count_if(words, has), -std::ssize(own));
    if (!has(words.front()) || score <= best_score) continue;
    best = setting;
    best_score = score;
  }
  return best;
}

}  // namespace

std::map<std::string, std::string> misspelt_variables(const Environment& environment) {
  constexpr std::string_view prefix = "COHORT_";
  std::vector<std::string> known = setting_names();
  for (std::string& name : known) name = variable_of(name);
  std::map<std::string, std::string> hints;
  for (const auto& [name, value] : environment) {
    if (uppercase(name.substr(0, prefix.size())) != prefix || value.empty()) continue;
    if (std::ranges::count(known, name) != 0 || describes_a_service(name, environment)) continue;
    if (std::ranges::count(names_of_paths, name) != 0) continue;
    const std::vector<std::string> words = words_of(name.substr(prefix.size()));
    if (const std::string hint = suggest(name, known); !hint.empty()) {
      hints[name] = hint;
    } else if (const auto setting = words.empty() ? std::nullopt : setting_with(words)) {
      hints[name] = fmt::format("; did you mean {}?", quote(variable_of(*setting)));
    }
  }
  return hints;
}

}  // namespace cohort::detail
