// The last thing before MPI_Finalize, which waits for all ranks and cannot say for which.
#pragma once

#include <mpi.h>

#include <chrono>
#include <mutex>
#include <vector>

namespace cohort::mpi {

/// A barrier whose lowest waiting rank learns who has not come.
///
/// A rank that has waited for a moment sends an empty synchronous message to rank 0, and to ever
/// more of the ranks below it until one is received. So the lowest waiting rank hears from all.
class RollCall {
 public:
  /// Collective on `comm`, which nothing else may use. False if some rank has not come by the
  /// deadline, or MPI has failed.
  bool run(MPI_Comm comm, std::chrono::steady_clock::time_point deadline);

  /// For another thread: the ranks that have not come, if this is the lowest rank that has.
  [[nodiscard]] std::vector<int> missing() const;

 private:
  void take_messages();
  void call_lower_ranks();
  [[nodiscard]] bool is_heard() const;

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<MPI_Request> sends_;  // To the ranks from 0 up.

  mutable std::mutex mutex_;
  std::vector<bool> has_come_;
  bool is_lowest_ = false;
};

}  // namespace cohort::mpi
