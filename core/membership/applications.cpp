#include "membership/applications.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "os/text.hpp"

namespace cohort::detail::membership {

void Applications::add(const Application& application, Deadline now) {
  entries_[application.process.id] = {application, now};
}

void Applications::remove_at(const Endpoint& address) {
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.application.process.address == address;
  });
}

void Applications::remove_members_of(const Generation& generation) {
  for (const Process& member : generation.members) entries_.erase(member.id);
}

void Applications::remove_stale(Deadline now) {
  std::erase_if(entries_,
                [&](const auto& entry) { return now - entry.second.heard_at > config_.silence; });
}

std::vector<Process> Applications::processes() const {
  std::vector<Process> all;
  all.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) all.push_back(entry.application.process);
  return all;
}

std::vector<int> Applications::missing_ranks() const {
  std::set<int> present{0};
  for (const auto& [id, entry] : entries_) {
    if (entry.application.heard_from == config_.self.id)
      present.insert(entry.application.launch_rank);
  }
  std::vector<int> missing;
  for (int rank = 0; rank < config_.launch_size; ++rank) {
    if (!present.contains(rank)) missing.push_back(rank);
  }
  return missing;
}

std::optional<Failure> Applications::find_conflict() const {
  std::map<int, const Process*> by_rank{{0, &config_.self}};
  for (const auto& [id, entry] : entries_) {
    const Application& other = entry.application;
    const int rank = other.launch_rank;
    if (rank < 0) continue;
    if (other.launch_size != config_.launch_size || rank >= config_.launch_size) {
      return Failure{
          Failure::Kind::mismatch, rank,
          fmt::format("ranks disagree on the world size: rank 0 has {} and rank {} has {}",
                      config_.launch_size, rank, other.launch_size)};
    }
    if (const auto [known, is_new] = by_rank.emplace(rank, &other.process); !is_new) {
      return Failure{Failure::Kind::other, rank,
                     fmt::format("two processes claim to be rank {}, on hosts {} and {}", rank,
                                 quote(known->second->hostname), quote(other.process.hostname))};
    }
  }
  return std::nullopt;
}

std::optional<Generation> Applications::found() const {
  if (std::cmp_less(entries_.size() + 1, config_.launch_size)) return std::nullopt;
  if (!missing_ranks().empty() || find_conflict()) return std::nullopt;
  Generation first{.job = config_.self.id, .min_ranks = config_.min_ranks};
  first.members.resize(config_.launch_size, config_.self);
  for (const auto& [id, entry] : entries_) {
    const Application& other = entry.application;
    if (other.launch_rank >= 0) first.members[other.launch_rank] = other.process;
  }
  return first;
}

std::optional<Failure> Applications::find_objection(const Application& application,
                                                    const std::string& state) const {
  const auto objection = [](const char* what, const std::string& ours, const std::string& theirs) {
    return Failure{Failure::Kind::mismatch, -1,
                   fmt::format("this process cannot join the running job, since they differ in "
                               "{}: the job has {}, and this process {}",
                               what, ours, theirs)};
  };
  if (application.terms != config_.terms)
    return objection("their settings", config_.terms, application.terms);
  if (!state.empty() && !application.state.empty() && application.state != state)
    return objection("what they track", state, application.state);
  return std::nullopt;
}

std::vector<Process> Applications::admissible(const std::vector<Process>& members,
                                              const std::string& state) const {
  std::vector<Process> admitted;
  if (entries_.empty() || state.empty()) return admitted;
  std::set<std::string> nodes;
  for (const Process& member : members) nodes.insert(member.node);
  for (const auto& [id, entry] : entries_) {
    const Application& application = entry.application;
    const bool has_room = config_.max_nodes == 0 ||
                          std::cmp_less(nodes.size(), config_.max_nodes) ||
                          nodes.contains(application.process.node);
    if (!has_room || application.state != state || application.heard_from != config_.self.id)
      continue;
    nodes.insert(application.process.node);
    admitted.push_back(application.process);
  }
  return admitted;
}

}  // namespace cohort::detail::membership
