#include "scope/choice.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "cohort/error.hpp"
#include "os/text.hpp"
#include "scope/hierarchy.hpp"

namespace cohort::detail {
namespace {

Backend load_or_compose(const std::string& name, const Settings& settings) {
  const std::size_t plus = name.find('+');
  if (plus == std::string::npos || name.find('/') != std::string::npos)
    return load_backend(name, settings);
  return compose(load_backend(cleaned(name.substr(0, plus)), settings),
                 load_backend(cleaned(name.substr(plus + 1)), settings));
}

bool says_auto(const std::string& name) { return lowercase(cleaned(name)) == "auto"; }

std::string name_meant(const std::string& name, const Settings& settings) {
  const std::string meant = says_auto(name) ? settings.backend.value_or(name) : name;
  return says_auto(meant) ? "auto" : cleaned(meant);
}

}  // namespace

BackendChoice::BackendChoice(const std::string& name, const Settings& settings)
    : settings_(settings), name_(name_meant(name, settings)) {
  backends_ =
      is_open() ? automatic_backends(settings) : std::vector{load_or_compose(name_, settings)};
  static_cast<void>(own_settings());
}

const Backend* BackendChoice::own_world() const {
  return !is_open() && backend().has(COHORT_OWN_WORLD) ? &backend() : nullptr;
}

std::vector<std::string> BackendChoice::candidates(bool can_start_mpi) const {
  std::vector<std::string> names;
  for (const Backend& backend : backends_) {
    if (is_open() && (can_start_mpi || !backend.has(COHORT_OWN_WORLD)))
      names.push_back(backend.name);
  }
  return names;
}

void BackendChoice::decide(const std::vector<std::string>& common, const std::vector<int>& nodes) {
  if (!is_open()) return;
  std::vector<int> ranks_on(std::ranges::max(nodes) + 1);
  for (const int node : nodes) ++ranks_on[node];
  const int fullest = std::ranges::max(ranks_on);
  std::erase_if(backends_, [&](const Backend& backend) {
    const int limit = backend.facts.local_rank_limit;
    return std::ranges::count(common, backend.name) == 0 || (limit != 0 && fullest > limit);
  });
  const auto spans_the_job = [&](const Backend& backend) {
    return ranks_on.size() == 1 || !backend.has(COHORT_ONE_NODE);
  };
  const auto best = std::ranges::find_if(backends_, spans_the_job);
  if (best != backends_.end()) {
    // A better backend lost only by being for one node, so it can still serve inside each.
    const bool composes =
        best != backends_.begin() && fullest > 1 && can_compose(backends_.front(), *best);
    backends_ = {composes ? compose(backends_.front(), *best) : *best};
  } else if (nodes.size() == 1) {
    backends_ = {load_backend("serial", settings_)};
  } else {
    throw Error(
        fmt::format("auto found no backend that all {} ranks can run on {} node(s); "
                    "`cohort info` shows what each node has",
                    nodes.size(), ranks_on.size()));
  }
  name_ = backend().name;
}

void BackendChoice::check_shape(int nodes, int ranks) const {
  if (nodes == 1 || !is_for_one_node()) return;
  throw Error(
      fmt::format("the backend {} works within one node, but this job has {} ranks on {} "
                  "nodes; choose \"auto\", or a backend that crosses the network",
                  quote(backend().name), ranks, nodes));
}

void BackendChoice::check_elastic() const {
  if (own_world() == nullptr) return;
  throw Error(fmt::format(
      "min_ranks makes a job elastic, but the backend {} cannot go on without a rank: MPI fixes "
      "its "
      "ranks when it starts, and ends them all when one dies; choose another backend, such as "
      "\"auto\", or leave out min_ranks",
      quote(backend().name)));
}

std::map<std::string, std::string> BackendChoice::own_settings() const {
  std::vector<std::string> names;
  for (const Backend& backend : backends_) {
    for (std::string& name : backend.setting_names()) names.push_back(std::move(name));
  }
  return backend_settings(settings_, names, current_environment());
}

}  // namespace cohort::detail
