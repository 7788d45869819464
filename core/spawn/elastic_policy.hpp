// What a supervisor does about the workers of an elastic job, from what they report on their links:
// which ends are only losses, which workers to replace, and which are no longer wanted.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "launch/launch.hpp"
#include "spawn/worker_process.hpp"

namespace cohort::detail {

class ElasticPolicy {
 public:
  using Workers = std::list<WorkerProcess>;

  enum class End : std::uint8_t {
    ordinary,  ///< A success or a failure, as in any job.
    quiet,     ///< The worker has left, or was not wanted.
    loss,      ///< The job may go on without it.
  };

  ElasticPolicy(const Settings& settings, const NodePlan& plan);

  /// Takes in what the workers have reported. Call it before the others.
  void update(const Workers& workers);

  /// For a worker that has just ended.
  [[nodiscard]] End judge(const WorkerProcess& ended) const;

  /// For a loss: what to tell a replacement, if one is to be started. That uses one up.
  [[nodiscard]] std::optional<ElasticLaunch> replace(const WorkerProcess& ended,
                                                     const Workers& workers);
  [[nodiscard]] int replacements_allowed() const { return allowed_; }
  /// Whether replacements are left, but the job has come too far for them.
  [[nodiscard]] bool is_too_late() const {
    return used_ < allowed_ && is_done_ && !is_short_of_ranks_;
  }
  /// How many ranks the latest generation has that a worker has reported, or 0.
  [[nodiscard]] int last_size() const { return size_; }

  /// Why a running worker should be killed, if it should: a text for the log, or an empty one for a
  /// worker whose end is no news.
  [[nodiscard]] std::optional<std::string> reason_to_kill(const WorkerProcess& worker,
                                                          const Workers& workers) const;

  /// Whether the workers know that they are too few, so that some may be saving their state.
  [[nodiscard]] bool is_short_of_ranks() const { return is_short_of_ranks_; }

 private:
  [[nodiscard]] bool can_admit(const Workers& workers) const;

  const ElasticLaunch launch_;
  const bool is_whole_job_;  ///< No other node has workers, or ever will.
  const Seconds grace_;
  bool is_elastic_;
  bool has_started_;
  bool is_done_ = false;  ///< The job has come so far that it admits no newcomer.
  bool is_short_of_ranks_ = false;
  int allowed_;
  int used_ = 0;
  std::uint64_t generation_ = 0;  ///< The latest that a worker has reported.
  int size_ = 0;
  std::vector<Endpoint> contacts_;
};

}  // namespace cohort::detail
