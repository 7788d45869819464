// From the string that the user gave to the backend that runs.
#pragma once

#include <string>
#include <vector>

#include "plugin/loader.hpp"

namespace cohort::detail {

/// A name is loaded at once and never replaced by another. "auto" stays open until the job's shape
/// and what all its ranks can run are known.
class BackendChoice {
 public:
  /// Throws `Error` if the backend cannot run here, or an option is unknown to it.
  BackendChoice(const std::string& name, const Settings& settings);

  /// "auto" while it is open. A worker that is given this makes the same choice.
  [[nodiscard]] const std::string& name() const { return name_; }

  /// The chosen backend, if it has its own world.
  [[nodiscard]] const Backend* own_world() const;

  /// While it is open: what this rank could run. Those with their own world need `can_start_mpi`.
  [[nodiscard]] std::vector<std::string> candidates(bool can_start_mpi) const;

  /// Closes the choice. `common` is what all ranks can run, and `nodes` the node of each rank.
  void decide(const std::vector<std::string>& common, const std::vector<int>& nodes);

  /// Throws `Error` if the chosen backend cannot span such a job.
  void check_shape(int nodes, int ranks) const;

  /// Throws `Error` if the chosen backend cannot regroup.
  void check_elastic() const;
  [[nodiscard]] bool is_for_one_node() const {
    return !is_open() && backend().has(COHORT_ONE_NODE);
  }

  /// Once it is closed.
  [[nodiscard]] const Backend& backend() const { return backends_.front(); }

  /// The values of the chosen backend's own settings.
  [[nodiscard]] std::map<std::string, std::string> own_settings() const;

 private:
  [[nodiscard]] bool is_open() const { return name_ == "auto"; }

  const Settings& settings_;
  std::string name_;
  std::vector<Backend> backends_;
};

}  // namespace cohort::detail
