#include "launch/elastic_launch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

int count_in(const std::string& text) {
  return static_cast<int>(std::clamp<std::int64_t>(parse_integer(text).value_or(0), 0, INT_MAX));
}

// "PORT/HOST", with port 0 for a private socket.
std::string endpoint_word(const Endpoint& endpoint) {
  return fmt::format("{}/{}", endpoint.port, endpoint.host);
}

Endpoint endpoint_in(const std::string& word) {
  const std::size_t slash = word.find('/');
  const int port = count_in(word.substr(0, slash));
  return {word.substr(slash + 1), port, port == 0};
}

}  // namespace

std::string ElasticLaunch::text() const {
  std::vector<std::string> words;
  if (door) {
    words.push_back(fmt::format("door={} min_ranks={} max_nodes={} node={}", endpoint_word(*door),
                                min_ranks, max_nodes, node));
  }
  if (is_newcomer) words.emplace_back("newcomer=1");
  if (replacements != 0) words.push_back(fmt::format("replacements={}", replacements));
  for (const Endpoint& contact : contacts) words.push_back("contact=" + endpoint_word(contact));
  return join(words, " ");
}

ElasticLaunch ElasticLaunch::parse(const std::string& text) {
  ElasticLaunch launch;
  for (const std::string& word : split(text, ' ')) {
    const std::string name = word.substr(0, word.find('='));
    const std::string value = word.substr(std::min(name.size() + 1, word.size()));
    if (name == "door") launch.door = endpoint_in(value);
    if (name == "min_ranks") launch.min_ranks = count_in(value);
    if (name == "max_nodes") launch.max_nodes = count_in(value);
    if (name == "node") launch.node = value;
    if (name == "newcomer") launch.is_newcomer = true;
    if (name == "replacements") launch.replacements = count_in(value);
    if (name == "contact") launch.contacts.push_back(endpoint_in(value));
  }
  return launch;
}

}  // namespace cohort::detail
