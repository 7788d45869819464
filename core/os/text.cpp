#include "os/text.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <numeric>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"

namespace cohort::detail {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char from : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 0; j < b.size(); ++j) {
      const std::size_t replaced = diagonal + (from == b[j] ? 0 : 1);
      diagonal = row[j + 1];
      row[j + 1] = std::min({replaced, row[j] + 1, row[j + 1] + 1});
    }
  }
  return row.back();
}

// Unlike std::tolower, it does not depend on the application's locale.
std::string shift_letters(std::string_view text, char from, char to) {
  std::string shifted(text);
  for (char& c : shifted) {
    if (c >= from && c < from + 26) c = static_cast<char>(c - from + to);
  }
  return shifted;
}

}  // namespace

std::string cleaned(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  while (true) {
    text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
    text = text.substr(0, text.find_last_not_of(blanks) + 1);
    const bool is_quoted =
        text.size() > 1 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
    if (!is_quoted) return std::string(text);
    text = text.substr(1, text.size() - 2);
  }
}

std::string lowercase(std::string_view text) { return shift_letters(text, 'A', 'a'); }

std::string uppercase(std::string_view text) { return shift_letters(text, 'a', 'A'); }

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lowercase(text);
  for (const auto& [on, off] : {std::pair("1", "0"),
                                {"on", "off"},
                                {"true", "false"},
                                {"yes", "no"},
                                {"y", "n"},
                                {"enable", "disable"},
                                {"enabled", "disabled"}}) {
    if (word == on || word == off) return word == on;
  }
  return std::nullopt;
}

std::optional<std::int64_t> parse_integer(std::string_view text) {
  std::int64_t value = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) return std::nullopt;
  return value;
}

int parse_bounded(std::string_view name, std::string_view text, int lowest, int highest) {
  const auto value = parse_integer(text.substr(text.starts_with('+') ? 1 : 0));
  if (!value || *value < lowest || *value > highest) {
    throw Error(fmt::format("{} is {}, but must be a whole number from {} to {}", name, quote(text),
                            lowest, highest));
  }
  return static_cast<int>(*value);
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const std::size_t end = std::min(text.find(separator), text.size());
    if (end != 0) parts.emplace_back(text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, separator));
}

std::string quote(std::string_view text) {
  constexpr std::size_t longest = 300;
  std::string quoted = "\"";
  for (const char c : text.substr(0, longest)) {
    const auto code = static_cast<unsigned char>(c);
    quoted += code < 0x20 || code == 0x7F ? fmt::format("\\x{:02x}", code) : std::string(1, c);
  }
  return quoted + (text.size() > longest ? "...\"" : "\"");
}

std::string name_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t most = 12;
  std::vector<std::string> names;
  for (std::size_t i = 0; i < std::min(ranks.size(), most); ++i) {
    names.push_back(fmt::format("rank {}", ranks[i]));
  }
  if (ranks.size() > most) names.push_back(fmt::format("{} more", ranks.size() - most));
  if (names.size() < 2) return names.empty() ? "no rank" : names[0];
  const std::string last = std::move(names.back());
  names.pop_back();
  return join(names, ", ") + " and " + last;
}

std::string name_duration(Seconds length) {
  const double seconds = length.count();
  return seconds < 100 ? fmt::format("{:.3g} s", seconds) : fmt::format("{:.0f} s", seconds);
}

std::string suggest(std::string_view typed, const std::vector<std::string>& candidates) {
  const auto distance = [&](const std::string& candidate) {
    return edit_distance(lowercase(typed.substr(0, 64)), lowercase(candidate));
  };
  const auto best = std::ranges::min_element(candidates, {}, distance);
  if (best == candidates.end() || distance(*best) > 2) return "";
  return fmt::format("; did you mean {}?", quote(*best));
}

std::string text_of(const std::exception_ptr& exception) {
  try {
    std::rethrow_exception(exception);
  } catch (const Error& error) {
    return error.what() + std::string_view("cohort: ").size();
  } catch (const std::bad_alloc& error) {
    const std::string limit = name_memory_limit();
    return error.what() + (limit.empty() ? "" : "; " + limit);
  } catch (const std::exception& error) {
    return error.what();
  } catch (const char* text) {
    return text;
  } catch (const std::string& text) {
    return text;
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

std::uint64_t stable_hash(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325U;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001B3U;
  return hash;
}

}  // namespace cohort::detail
