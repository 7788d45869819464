// Decides which processes join a job, and makes the job's membership from their hellos.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cohort/types.hpp"
#include "control/rank_view.hpp"

namespace cohort::detail {

/// Whom a server admits. These are the server rank's own values, which the server needs beforehand
/// because another rank's `Hello` may arrive first.
struct Admission {
  int world_size = 1;
  int server_rank = 0;
  std::uint64_t generation = 0;
  std::string rendezvous_id{};  ///< Tells this server from an earlier one at the same address.
  std::string token{};
  std::string shared_settings{};  ///< The settings that all ranks must share, as text.
  Seconds node_timeout{60};
  /// How many connections may be unauthenticated at once, beyond one for each missing rank.
  std::size_t spare_connections = 256;
  /// Whether the listener is a copy of one that later generations of an elastic job use too. The
  /// server then accepts nothing after start-up, so that their ranks wait in its backlog.
  bool shares_listener = false;
};

class Roster {
 public:
  /// It borrows both, and marks arrivals in `ranks`.
  Roster(const Admission& admission, RankViews& ranks)
      : admission_(admission), ranks_(ranks), arrivals_(ranks.size()), missing_(ranks.size()) {}

  /// Why the sender is turned away without disturbing the job, if it is.
  [[nodiscard]] std::optional<Refusal> find_refusal(const Hello& hello, bool has_failed) const;

  /// For a sender that is not refused: why the job cannot start with it, if it cannot.
  [[nodiscard]] std::optional<Failure> find_conflict(const Hello& hello) const;

  /// Counts the rank as arrived, unless it already has or does not exist. `server_address` is the
  /// server's end of its connection.
  void add(Hello hello, std::string server_address);

  /// How many ranks have yet to arrive.
  [[nodiscard]] std::size_t missing() const { return missing_; }

  /// Call it once, when no rank is missing. It uses up the hellos.
  [[nodiscard]] Membership make_membership();

 private:
  struct Arrival {
    Hello hello;
    std::string server_address;
  };

  [[nodiscard]] bool exists(int rank) const { return rank >= 0 && rank < admission_.world_size; }

  const Admission& admission_;
  RankViews& ranks_;
  std::vector<Arrival> arrivals_;
  std::size_t missing_;
};

}  // namespace cohort::detail
