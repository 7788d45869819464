#include "control/roster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

// What the ranks of one node have said about it.
struct NodeSummary {
  int ranks = 0;
  std::set<int> cpus;
  double cpu_quota = 0;
  std::set<int> local_ranks;
  bool repeats_a_local_rank = false;

  void add(const Hello& hello) {
    ++ranks;
    cpus.insert(hello.cpus.begin(), hello.cpus.end());
    cpu_quota = std::max(cpu_quota, hello.cpu_quota);
    if (hello.launcher_local_rank >= 0 && !local_ranks.insert(hello.launcher_local_rank).second)
      repeats_a_local_rank = true;
  }

  [[nodiscard]] bool is_oversubscribed() const {
    return std::cmp_greater(ranks, cpus.size()) || (cpu_quota > 0 && ranks > std::ceil(cpu_quota));
  }
};

}  // namespace

std::optional<Refusal> Roster::find_refusal(const Hello& hello, bool has_failed) const {
  if (hello.generation != admission_.generation) {
    // The server of a later generation may yet take this address. An earlier one is over for good.
    return Refusal{hello.generation > admission_.generation,
                   fmt::format("the job there is in generation {} and this rank in generation {}",
                               admission_.generation, hello.generation)};
  }
  if (exists(hello.rank) && ranks_[hello.rank].arrived && (has_failed || ranks_[hello.rank].left))
    return Refusal{true, "its job has ended"};
  // A job that is already running is not failed by an extra process.
  const auto conflict = missing_ == 0 ? find_conflict(hello) : std::nullopt;
  if (conflict) return Refusal{false, conflict->message};
  return std::nullopt;
}

std::optional<Failure> Roster::find_conflict(const Hello& hello) const {
  const auto disagreement = [&](const char* what, const auto& expected, const auto& given) {
    return Failure{Failure::Kind::mismatch, hello.rank,
                   fmt::format("ranks disagree on {}: rank {} has {} and rank {} has {}", what,
                               admission_.server_rank, expected, hello.rank, given)};
  };
  if (hello.world_size != admission_.world_size || !exists(hello.rank))
    return disagreement("the world size", admission_.world_size, hello.world_size);
  if (ranks_[hello.rank].arrived) {
    return Failure{Failure::Kind::other, hello.rank,
                   fmt::format("two processes claim to be rank {}, on hosts {} and {}", hello.rank,
                               quote(ranks_[hello.rank].hostname), quote(hello.hostname))};
  }
  if (hello.shared_settings != admission_.shared_settings)
    return disagreement("their settings", admission_.shared_settings, hello.shared_settings);
  return std::nullopt;
}

void Roster::add(Hello hello, std::string server_address) {
  const int rank = hello.rank;
  if (!exists(rank) || std::exchange(ranks_[rank].arrived, true)) return;
  ranks_[rank].hostname = hello.hostname;
  arrivals_[rank] = {std::move(hello), std::move(server_address)};
  --missing_;
}

Membership Roster::make_membership() {
  const std::vector<Arrival> arrivals = std::exchange(arrivals_, {});
  const Hello& server = arrivals[admission_.server_rank].hello;
  Membership made{admission_.generation, admission_.server_rank};
  made.backends = server.backends;

  // A launcher may put several of its nodes on one machine.
  const auto node_key = [](const Hello& hello) {
    return std::pair(hello.hostname, hello.launcher_node);
  };
  std::map<std::pair<std::string, int>, int> numbers;
  std::map<int, NodeSummary> nodes;
  for (const Arrival& arrival : arrivals) {
    const Hello& hello = arrival.hello;
    const auto [entry, is_new] = numbers.emplace(node_key(hello), static_cast<int>(nodes.size()));
    if (is_new) made.hostnames.push_back(hello.hostname);
    made.nodes.push_back(entry->second);
    nodes[entry->second].add(hello);
    if (made.server_address.empty() && entry->first != node_key(server))
      made.server_address = arrival.server_address;
    std::erase_if(made.backends, [&](const std::string& backend) {
      return std::ranges::count(hello.backends, backend) == 0;
    });
  }
  for (const auto& [number, node] : nodes) {
    if (node.is_oversubscribed()) made.oversubscribed_nodes.push_back(number);
    if (node.repeats_a_local_rank) made.nodes_with_repeated_local_ranks.push_back(number);
  }
  return made;
}

}  // namespace cohort::detail
