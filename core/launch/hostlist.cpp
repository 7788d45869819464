#include "launch/hostlist.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/error.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {
namespace {

constexpr std::size_t longest_name = 255;
constexpr auto npos = std::string_view::npos;

class ListParser {
 public:
  ListParser(std::string_view variable, std::string_view list) : variable_(variable), list_(list) {}

  [[nodiscard]] std::vector<std::string> hosts() const {
    std::vector<std::string> all;
    for (std::string_view rest = list_; !rest.empty();) {
      if (separators.find(rest.front()) != npos) {
        rest.remove_prefix(1);
        continue;
      }
      for (std::string& name : take_item(rest)) all.push_back(std::move(name));
      check_count(all.size());
    }
    return all;
  }

  [[nodiscard]] std::vector<int> counts() const {
    std::vector<int> all;
    for (std::string_view item : fields(list_)) {
      std::size_t repeats = 1;
      if (const auto open = item.find("(x"); open != npos && item.ends_with(')')) {
        repeats = number(item.substr(open + 2, item.size() - open - 3));
        item = item.substr(0, open);
      }
      const std::size_t count = number(item);
      if (count > rank_limit) refuse(fmt::format("a count is above {}", rank_limit));
      if (repeats == 0) refuse("a count is repeated 0 times");
      check_count(all.size() + repeats);
      all.insert(all.end(), repeats, static_cast<int>(count));
    }
    return all;
  }

 private:
  static constexpr std::string_view separators = ", \t\n";

  [[noreturn]] void refuse(std::string_view why) const {
    throw Error(fmt::format("{} is {}, in which {}", variable_, quote(list_), why));
  }

  void check_count(std::size_t count) const {
    if (count > rank_limit) refuse(fmt::format("there are more than {} nodes", rank_limit));
  }

  // Unlike `split`, it keeps empty fields, which are errors here.
  static std::vector<std::string_view> fields(std::string_view text) {
    std::vector<std::string_view> parts;
    for (auto comma = text.find(','); comma != npos; comma = text.find(',')) {
      parts.push_back(text.substr(0, comma));
      text.remove_prefix(comma + 1);
    }
    parts.push_back(text);
    return parts;
  }

  [[nodiscard]] std::size_t number(std::string_view text) const {
    const auto value = parse_integer(text);
    if (!value || text.front() == '-' || text.size() > longest_name) {
      refuse(fmt::format("{} is not a number", quote(text)));
    }
    return static_cast<std::size_t>(*value);
  }

  // Expands the text between two brackets. A range is padded to the written width of its lower
  // bound.
  [[nodiscard]] std::vector<std::string> numbers(std::string_view ranges) const {
    std::vector<std::string> all;
    for (const std::string_view range : fields(ranges)) {
      const auto dash = range.find('-');
      const std::string_view first = range.substr(0, dash);
      const std::size_t low = number(first);
      const std::size_t high = dash == npos ? low : number(range.substr(dash + 1));
      if (high < low) refuse(fmt::format("the range {} runs backwards", range));
      check_count(all.size() + (high - low) + 1);
      for (std::size_t n = low; n <= high; ++n) {
        all.push_back(fmt::format("{:0{}}", n, first.size()));
      }
    }
    return all;
  }

  // Makes each of `names` into one name for each ending, so that the leftmost varies slowest.
  void extend(std::vector<std::string>& names, const std::vector<std::string>& endings) const {
    check_count(names.size() * endings.size());
    std::vector<std::string> longer;
    longer.reserve(names.size() * endings.size());
    for (const std::string& name : names) {
      for (const std::string& ending : endings) {
        if (name.size() + ending.size() > longest_name) {
          refuse(fmt::format("a name is longer than {} bytes", longest_name));
        }
        longer.push_back(name + ending);
      }
    }
    names = std::move(longer);
  }

  std::vector<std::string> take_item(std::string_view& rest) const {
    std::vector<std::string> names{""};
    while (!rest.empty() && separators.find(rest.front()) == npos) {
      if (rest.front() == ']') refuse("a bracket is never opened");
      if (rest.front() == '[') {
        const auto close = rest.find(']');
        if (close == npos) refuse("a bracket is never closed");
        extend(names, numbers(rest.substr(1, close - 1)));
        rest.remove_prefix(close + 1);
      } else {
        const auto end = std::min(rest.find_first_of("[], \t\n"), rest.size());
        extend(names, {std::string(rest.substr(0, end))});
        rest.remove_prefix(end);
      }
    }
    return names;
  }

  std::string_view variable_;
  std::string_view list_;
};

}  // namespace

std::vector<std::string> expand_hostlist(std::string_view variable, std::string_view list) {
  return ListParser(variable, list).hosts();
}

std::vector<int> expand_counts(std::string_view variable, std::string_view list) {
  return ListParser(variable, list).counts();
}

}  // namespace cohort::detail
