// The cause of a failed job, in the form in which it reaches every rank.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>

#include "cohort/error.hpp"

namespace cohort::detail {

struct Failure {
  enum class Kind : std::uint8_t {
    other,
    mismatch,
    peer,        ///< A rank died, threw or became unreachable.
    timeout,     ///< A call timed out, or the ranks are deadlocked.
    left_early,  ///< A rank ended normally, but without a call that the others wait for.
  };

  /// What an elastic job does about it.
  enum class Recovery : std::uint8_t {
    none,       ///< It is a bug, and ends the job.
    regroup,    ///< Ranks may have been lost. Those that still answer go on.
    drop_rank,  ///< The same, but `rank` has held the others up, and goes even if it answers.
  };

  Kind kind = Kind::other;
  int rank = -1;  ///< The world rank at fault, or -1.
  std::string message{};
  Recovery recovery = Recovery::none;

  auto fields() { return std::tie(kind, rank, message, recovery); }

  /// For a rank that has died or cannot be reached.
  static Failure loss(int rank, std::string message) {
    return {Kind::peer, rank, std::move(message), Recovery::regroup};
  }
  /// For a wait that has passed its timeout, perhaps because a rank is stopped or cut off.
  static Failure delay(int rank, std::string message) {
    return {Kind::timeout, rank, std::move(message), Recovery::regroup};
  }
  /// For an error of a backend, which is most often the first sign of a loss.
  static Failure in_backend(int rank, std::string message) {
    return {Kind::other, rank, std::move(message), Recovery::regroup};
  }

  [[nodiscard]] bool is_survivable() const { return recovery != Recovery::none; }

  [[noreturn]] void raise() const {
    switch (kind) {
      case Kind::mismatch:
        throw MismatchError(message, rank);
      case Kind::peer:
      case Kind::left_early:
        throw PeerError(message, rank);
      case Kind::timeout:
        throw TimeoutError(message, rank);
      default:
        throw Error(message, rank);
    }
  }
};

}  // namespace cohort::detail
