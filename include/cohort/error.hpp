// What cohort throws. docs/troubleshooting.md goes from each message to its remedy.
#pragma once

#include <stdexcept>
#include <string>

#include "cohort/constants.h"

namespace cohort {

/// The base of all of cohort's errors. A call refused for its arguments throws this type itself,
/// before any traffic, and leaves the scope usable.
class COHORT_API Error : public std::runtime_error {
 public:
  /// `what()` is "cohort: " and then `message`.
  explicit Error(const std::string& message, int rank = -1)
      : std::runtime_error("cohort: " + message), rank_(rank) {}

  /// The world rank at fault, or -1 where there is none.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// Ranks made different calls, or disagree on a setting. It ends the scope on every rank.
class COHORT_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank died, threw or left while it was needed. It ends the scope on every rank.
class COHORT_API PeerError : public Error {
 public:
  using Error::Error;
};

/// A call or the start-up passed its deadline. It ends the scope on every rank.
class COHORT_API TimeoutError : public Error {
 public:
  using Error::Error;
};

/// A spawned job failed. All of its processes have ended by the time this is thrown.
class COHORT_API SpawnError : public Error {
 public:
  using Error::Error;
};

}  // namespace cohort
