// The barrier before MPI_Finalize. MPI_Finalize itself waits for all ranks too, but has no deadline
// and cannot say which ranks are missing.
#pragma once

#include <mpi.h>

#include <chrono>
#include <mutex>
#include <vector>

namespace cohort::mpi {

/// A barrier in which the lowest waiting rank learns which ranks have not arrived.
///
/// A rank that has waited for 0.1 s announces itself to rank 0 with an empty synchronous send,
/// which completes only if rank 0 is in the barrier too. Until one such send completes, it
/// announces itself to ever more of the ranks below it. So the lowest waiting rank hears from all
/// the others.
class ExitBarrier {
 public:
  /// Collective on `comm`, which nothing else may use. Returns false if some rank has not arrived
  /// by the deadline, or if MPI has failed.
  bool run(MPI_Comm comm, std::chrono::steady_clock::time_point deadline);

  /// The ranks that have not arrived, if this is the lowest rank that has; otherwise none. Another
  /// thread may call it during `run`.
  [[nodiscard]] std::vector<int> missing() const;

 private:
  void receive_announcements();
  void announce_to_lower_ranks();
  [[nodiscard]] bool is_acknowledged() const;

  MPI_Comm comm_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<MPI_Request> sends_;  // The announcement to rank r is at index r.

  mutable std::mutex mutex_;  // Guards the members below.
  std::vector<bool> has_arrived_;
  bool is_lowest_ = false;
};

}  // namespace cohort::mpi
