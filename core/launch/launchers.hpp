// The table of launchers: which variables each one sets, and how a row is read.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "launch/launch.hpp"
#include "launch/variables.hpp"

namespace cohort::detail {

/// One row. A variable that the launcher lacks is "".
struct Launcher {
  /// What it starts: every rank of a job, or one process on each node.
  enum class Starts : std::uint8_t { ranks, nodes };
  /// Whether MPI can start its world from it. With `by_pmi` the process's PMI variables tell.
  enum class Mpi : std::uint8_t { no, yes, by_pmi };

  const char* name;
  Starts starts = Starts::ranks;
  Mpi mpi = Mpi::no;
  /// The row applies if this is set. Without it, the row applies if `rank` or `size` is.
  const char* sign = "";
  /// Tells that the variables are set for a process that the launcher did not start as a task.
  bool (*except)(const Variables&) = nullptr;

  const char* rank = "";
  const char* size = "";
  const char* local_rank = "";
  const char* local_size = "";
  const char* node_rank = "";
  const char* nnodes = "";
  /// Variables, separated by blanks, that together tell this job from those beside it.
  const char* job = "";
  /// Reads what no column describes, once the columns have been read.
  void (*complete)(const Variables&, Launch&) = nullptr;
  /// The launcher's flag that hands a variable to every rank, with {0} for its name and {1} for its
  /// value.
  const char* passes = "";

  [[nodiscard]] bool applies(const Variables& variables) const;

  /// Throws an `Error` that names a bad variable.
  [[nodiscard]] Launch read(const Variables& variables) const;

  /// Tells this process of the launcher from any other.
  [[nodiscard]] std::string fingerprint(const Variables& variables) const;
};

/// In the order in which they nest, innermost first.
std::span<const Launcher> launchers();

/// Two rows stand apart from that order, since they use the same variables. torchrun, or cohort in
/// its place, runs inside every other launcher; anyone may set plain variables.
const Launcher& torchrun_launcher();
const Launcher& plain_launcher();

/// Lays an address and a port from the user's variables over the launcher's. A bad one is only
/// noted, since the job may need neither.
void read_master(const Variables& variables, Launch& launch, const char* address = "MASTER_ADDR",
                 const char* port = "MASTER_PORT");

/// A port of the job's own, below those that the kernel hands out and below torchrun's. The steps
/// of one job get different ones.
int derived_port(std::string_view job, std::uint64_t step);

}  // namespace cohort::detail
