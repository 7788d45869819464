// Starts launch_probe in various ways, and judges what it prints.
#pragma once

#include <list>
#include <string>
#include <vector>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

/// Runs a line of bash, in which launch_probe, cohort and torchrun are on the path, and mpirun may
/// run as root and oversubscribe. A job that fails anywhere in it fails the line.
Words shell(const std::string& line);

/// `cohort run FLAGS -- sh -c SCRIPT`
Words run_script(const std::string& flags, const std::string& script);

/// Expects success, and returns the output.
Words lines_of(const Words& command, const Environment& environment = {});

/// Expects success, and each rank's line `times` times for each of the comma-separated `backends`.
/// `nodes` has each rank's node, from which the local ranks follow.
void expect_job(const Ended& ended, const std::string& backends, const std::vector<int>& nodes,
                int times = 1);

/// Expects a failure that mentions all of `phrases`, and no rank that thinks it has a job.
void expect_refusal(const Ended& ended, const Words& phrases);

/// A job of launch_probe whose ranks are started one by one, as a Kubernetes operator does, and
/// meet on loopback.
class ProbeJob {
 public:
  explicit ProbeJob(int size, Words arguments = {"shm"}, int port = free_port());

  [[nodiscard]] int port() const { return port_; }

  Process& start(int rank, const Environment& environment = {});
  ProbeJob& start_all(const Environment& environment = {});

  /// Waits for the ranks that were started, and puts their output together under the worst status.
  Ended wait();

  /// A connection to rank 0, once that listens.
  [[nodiscard]] detail::Fd connect() const;

 private:
  int size_;
  int port_;
  Words arguments_;
  std::list<Process> ranks_;
};

bool has_mpich();
bool has_torchrun();

/// The nodes of tests/launch/with-cluster.
class Cluster {
 public:
  /// What this machine lacks for one; empty if nothing.
  static std::string missing(bool with_slurm);

  explicit Cluster(bool with_slurm);

  /// Runs a line as `shell` does, on the login node, where $TMPDIR is shared by all nodes.
  /// `both A B` there runs two lines at once.
  Ended run(const std::string& line, Seconds limit = std::chrono::seconds(60));

 private:
  Process process_;
};

}  // namespace cohort::test
