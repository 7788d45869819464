// The processes that have applied to this one: to found a job with it, or to join its job.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "membership/config.hpp"

namespace cohort::detail::membership {

class Applications {
 public:
  /// It borrows `config`.
  explicit Applications(const Config& config) : config_(config) {}

  void add(const Application& application, Deadline now);
  void remove_at(const Endpoint& address);
  /// Forgets those that are members now, and those that have stopped applying.
  void remove_members_of(const Generation& generation);
  void remove_stale(Deadline now);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] std::vector<Process> processes() const;

  // For the founder.

  /// The launcher's ranks that have yet to apply.
  [[nodiscard]] std::vector<int> missing_ranks() const;
  /// Why no job can be founded with these applicants, if none can.
  [[nodiscard]] std::optional<Failure> find_conflict() const;
  /// Generation 0, once every rank has applied and none is in conflict.
  [[nodiscard]] std::optional<Generation> found() const;

  // For a member. `state` describes what it tracks, and is empty if that is not known yet.

  /// Why the applicant can never join, if it cannot.
  [[nodiscard]] std::optional<Failure> find_objection(const Application& application,
                                                      const std::string& state) const;
  /// Those that can be added to these members now.
  [[nodiscard]] std::vector<Process> admissible(const std::vector<Process>& members,
                                                const std::string& state) const;

 private:
  struct Entry {
    Application application;
    Deadline heard_at;
  };

  const Config& config_;
  std::map<ProcessId, Entry> entries_;
};

}  // namespace cohort::detail::membership
