// What a process knows before it takes part in an elastic job.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "membership/messages.hpp"

namespace cohort::detail::membership {

struct Config {
  Process self{};
  /// The job's well-known address, where processes that know no member apply.
  Endpoint door{};
  /// Whether any process on its host may listen there, and not only the first rank 0.
  bool is_door_fixed = false;
  std::vector<Endpoint> contacts{};  ///< Of members, if a supervisor knows some.

  /// -1 if the job is known to run already. Rank 0 founds it once all `launch_size` have applied.
  int launch_rank = -1;
  int launch_size = 0;
  std::uint64_t former_job = 0;
  /// Whether rank 0 first gives a job that runs already the time to make itself known at the door.
  bool listens_first = false;

  int min_ranks = 1;
  int max_nodes = 0;    ///< 0 for no limit.
  std::string terms{};  ///< The settings that a newcomer must share with the job, as text.

  /// How long a member may be silent during a regrouping before the others go on without it.
  Clock::duration silence = std::chrono::seconds(10);
  /// How long a job waits for a replacement to show itself, and a newcomer for the job to do so.
  Clock::duration patience = std::chrono::seconds(60);
  /// How long a job waits for a replacement that has shown itself to become ready.
  Clock::duration long_patience = std::chrono::minutes(30);

  /// How often messages are repeated.
  [[nodiscard]] Clock::duration period() const {
    return std::min<Clock::duration>(silence / 8, std::chrono::milliseconds(500));
  }
};

}  // namespace cohort::detail::membership
