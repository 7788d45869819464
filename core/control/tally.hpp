// Groups the ranks that have the same text, so that a message about a large job stays short.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "os/text.hpp"

namespace cohort::detail {

/// It has one entry for each distinct text, in the order in which the texts were first added.
class Tally {
 public:
  void add(const std::string& text, int rank) {
    const auto [index, is_new] = indices_.emplace(text, entries_.size());
    if (is_new) entries_.push_back({text, {}});
    entries_[index->second].ranks.push_back(rank);
  }

  [[nodiscard]] std::size_t size() const { return entries_.size(); }

  /// The first rank of the entry with the fewest ranks. In a tie the later entry wins.
  [[nodiscard]] int odd_one_out() const {
    const auto smaller = [](const Entry& a, const Entry& b) {
      return a.ranks.size() < b.ranks.size();
    };
    return std::min_element(entries_.rbegin(), entries_.rend(), smaller)->ranks.front();
  }

  /// "<ranks><separator><text>" for each entry, as far as a message has room.
  [[nodiscard]] std::vector<std::string> lines(std::string_view separator) const {
    constexpr std::size_t most = 16;
    std::vector<std::string> lines;
    for (std::size_t i = 0; i < std::min(size(), most); ++i) {
      lines.push_back(
          fmt::format("{}{}{}", name_ranks(entries_[i].ranks), separator, entries_[i].text));
    }
    if (size() > most) lines.push_back(fmt::format("and {} more", size() - most));
    return lines;
  }

 private:
  struct Entry {
    std::string text;
    std::vector<int> ranks;
  };

  std::map<std::string, std::size_t> indices_;
  std::vector<Entry> entries_;
};

/// Lines to follow the first line of a message.
inline std::string indented(const std::vector<std::string>& lines) {
  return lines.empty() ? "" : "\n  " + join(lines, "\n  ");
}

}  // namespace cohort::detail
