// Lets spawned workers join an MPI world, which only a launcher such as mpirun can start.
//
// mpirun cannot run a lambda, but MPI_Init believes whatever environment it finds. So the workers
// are started as on any backend, mpirun starts one stub (launch_stub.cpp) for each, and a worker
// adopts its stub's environment. The stubs end when the `MpiLauncher` or its process does, and
// mpirun then cleans up. mpirun itself runs under one more stub, which ends it and removes its
// files even if it hangs.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "os/fd.hpp"
#include "plugin/loader.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::detail {

class MpiLauncher {
 public:
  /// Throws `Error` if the backend has no launcher, or the stub is not installed.
  MpiLauncher(const Backend& backend, int nproc);
  ~MpiLauncher() { stop(); }

  /// The socket on which the worker of this rank waits for its stub.
  [[nodiscard]] Fd listen_for_stub(int rank) const;

  /// Call it after the workers have been forked, so that they do not inherit the socket that keeps
  /// the stubs alive. If the launcher ends before the workers, the job fails with its output.
  void start(Supervisor& supervisor);

  /// What to append to the message of a failed job: the resource limits that may have hindered MPI
  /// and, if no rank `has_joined`, the launcher's output.
  [[nodiscard]] std::string explain_failure(bool has_joined);

 private:
  void stop() noexcept;
  ssize_t read_output();
  [[nodiscard]] std::string quote_output() const;

  int nproc_;
  std::string socket_name_;
  std::string program_;  ///< Such as "mpirun".
  std::vector<std::string> command_;
  Fd stubs_listener_;  ///< All stubs connect to this, and end when it is closed.
  Fd output_socket_;
  std::string output_;
  bool is_first_cause_ = false;  ///< If so, the job's failure quotes `output_` already.
  pid_t pid_ = -1;
};

/// In a worker: waits for its stub, and takes over the stub's variables and its socket to the
/// launcher, in place of those of any MPI job that the spawning process is part of.
void adopt_stub_environment(const Fd& listener, Seconds timeout);

}  // namespace cohort::detail
