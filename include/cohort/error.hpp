// The exceptions that cohort throws. docs/troubleshooting.md gives the remedy for each message.
#pragma once

#include <stdexcept>
#include <string>

#include "cohort/constants.h"

namespace cohort {

/// The base of all of cohort's errors. A call with bad arguments throws this type itself, before it
/// communicates, and the job can go on.
class COHORT_API Error : public std::runtime_error {
 public:
  /// `what()` is "cohort: " and then `message`.
  explicit Error(const std::string& message, int rank = -1)
      : std::runtime_error("cohort: " + message), rank_(rank) {}

  /// The world rank that caused the error, or -1 if there is none.
  [[nodiscard]] int rank() const noexcept { return rank_; }

 private:
  int rank_;
};

/// Ranks made different calls, or disagree on a setting. The job has failed on every rank.
class COHORT_API MismatchError : public Error {
 public:
  using Error::Error;
};

/// A rank died, threw or left while it was needed. The job has failed on every rank.
class COHORT_API PeerError : public Error {
 public:
  using Error::Error;
};

/// An elastic job has fewer ranks than `min_ranks`. Unlike after any other `PeerError`, the ranks
/// that are left hold the last commit and `world()` works, so they can save their state.
class COHORT_API TooFewRanksError : public PeerError {
 public:
  using PeerError::PeerError;
};

/// A call or the start-up passed its deadline. The job has failed on every rank.
class COHORT_API TimeoutError : public Error {
 public:
  using Error::Error;
};

/// This process is no longer part of its elastic job, which goes on or has ended well: SIGTERM has
/// asked it to leave, or it has come too late to join. Nothing has failed.
class COHORT_API LeftJob : public Error {
 public:
  using Error::Error;
};

/// A spawned job failed. All of its processes have ended by the time this is thrown.
class COHORT_API SpawnError : public Error {
 public:
  using Error::Error;
};

}  // namespace cohort
