// The nonblocking MPI calls that make up one operation.
#pragma once

#include <mpi.h>

#include <functional>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::mpi {

/// Holds the requests of one operation until they are complete. The buffers stay the caller's.
class Requests {
 public:
  /// Starts the send and the receive of a send, a recv or an exchange.
  void start_transfer(const Call& call, int tag, MPI_Comm comm);

  /// Where to store the request of one more nonblocking collective.
  MPI_Request* add_collective() { return &collectives_.emplace_back(MPI_REQUEST_NULL); }

  /// Has `test` run `action` once all requests are complete.
  void then(std::function<void()> action) { then_ = std::move(action); }

  /// Makes progress, and returns whether the operation is complete. With `is_aborted` it cancels
  /// what MPI can cancel, and throws once MPI no longer uses the buffers.
  bool test(bool is_aborted);

  /// Whether MPI sends this transfer eagerly. Its data then arrives without polling, so a long wait
  /// may sleep between polls.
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
