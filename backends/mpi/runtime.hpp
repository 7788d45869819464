// What MPI has once per process: its start and end, its threading level, and its launcher.
#pragma once

#include <mpi.h>

#include <mutex>
#include <string>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::mpi {

/// Throws if an MPI call failed.
void check(int code, const char* call);

/// "Open MPI v4.1.4"
std::string library_version();

bool has_started();

/// Whether MPI takes pointers to GPU memory. MPI must have started.
bool is_cuda_aware();

/// Copies within host or GPU memory, unless the data is already in place.
void copy(ConstBuffer from, void* to);

/// Starts MPI, unless the application or an earlier scope has.
void start(const Host& host);

/// Finalizes MPI, if `start` started it.
void stop() noexcept;

/// While `stop` waits: see `DistModel::missing_at_exit`.
std::vector<int> missing_at_exit();

/// A job has failed, so `stop` must not count on the other ranks.
void note_failure() noexcept;

/// Hold it around MPI calls. It locks only where MPI cannot take calls from several threads at
/// once.
std::unique_lock<std::mutex> take_turn();

/// How MPI reduces a pair so that it gives cohort's answers.
struct Arithmetic {
  MPI_Datatype type;
  MPI_Op op;
};
Arithmetic arithmetic_for(DataType type, Op op);

std::vector<std::string> launch_command(int nproc);

}  // namespace cohort::mpi
