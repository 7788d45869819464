// The cause of a failed job, in the form in which it reaches every rank.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>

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

  Kind kind = Kind::other;
  int rank = -1;  ///< The world rank at fault, or -1.
  std::string message{};

  auto fields() { return std::tie(kind, rank, message); }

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
