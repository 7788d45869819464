// The nonblocking MPI calls that make up one operation.
#pragma once

#include <mpi.h>

#include <functional>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::mpi {

class Requests {
 public:
  /// Starts the send and the receive of a send, a recv or an exchange.
  void start_transfer(const Call& call, int tag, MPI_Comm comm);

  /// The place for the request of one more collective.
  MPI_Request* add_collective() { return &collectives_.emplace_back(MPI_REQUEST_NULL); }

  /// Has `test` run `action` once all requests are complete.
  void then(std::function<void()> action) { then_ = std::move(action); }

  /// Whether the operation is complete. With `is_aborted` it cancels what MPI can cancel, and
  /// throws once MPI has let go of the buffers.
  bool test(bool is_aborted);

  /// Whether the data arrives without being polled for, so that a long wait can sleep.
  [[nodiscard]] bool is_small() const { return is_small_; }

 private:
  bool are_done();

  MPI_Request receiving_ = MPI_REQUEST_NULL;
  MPI_Request sending_ = MPI_REQUEST_NULL;
  std::vector<MPI_Request> collectives_;
  std::function<void()> then_;
  bool is_small_ = false;
  bool is_cancelled_ = false;
};

}  // namespace cohort::mpi
