// Lets forked workers join a world that only mpirun can start.
//
// mpirun cannot run a lambda, and MPI_Init believes whatever environment it finds. So the workers
// are forked as on any backend, mpirun starts one stub for each, and a worker adopts its stub's
// environment. The stubs end when this object or its process does, and mpirun then cleans up.
// mpirun itself runs under one more stub, which sees to its end and its files even if it hangs.
#pragma once

#include <sys/types.h>

#include <string>

#include "os/socket.hpp"
#include "plugin/loader.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::detail {

class ExternalLauncher {
 public:
  /// Throws `Error` if the backend has no launcher, or the stub is not installed.
  ExternalLauncher(const Backend& backend, int nproc);
  ExternalLauncher(const ExternalLauncher&) = delete;
  ExternalLauncher& operator=(const ExternalLauncher&) = delete;
  ~ExternalLauncher();

  /// Where a worker waits for its stub.
  [[nodiscard]] Fd listen_for_stub(int rank) const;

  /// After the workers have been forked, so that they do not hold the stubs' lifeline. If the
  /// launcher ends before the workers, the job fails with its output.
  void start(Supervisor& supervisor);

  /// Ends the launcher. Returns its output as further lines for an error, or nothing.
  [[nodiscard]] std::string finish();

 private:
  void stop() noexcept;
  ssize_t read_output();
  [[nodiscard]] std::string quote_output() const;

  std::string name_;
  std::string launcher_;
  std::vector<std::string> command_;
  Fd lifeline_;
  Fd output_;
  std::string said_;
  pid_t pid_ = -1;
};

/// In a worker: waits for its stub, and takes on its variables and its socket to the launcher in
/// place of those of any MPI job around the spawn.
void adopt_stub_environment(const Fd& listener, Seconds timeout);

}  // namespace cohort::detail
