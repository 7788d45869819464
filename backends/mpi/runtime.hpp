// What MPI has once per process: its start and end, its thread level, and its operators.
#pragma once

#include <mpi.h>

#include <string>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::mpi {

/// Whether mpi.h is Open MPI's. Under the standard ABI it is not, whichever library is loaded.
#ifdef OPEN_MPI
inline constexpr bool is_open_mpi = true;
#else
inline constexpr bool is_open_mpi = false;
#endif

/// Throws if an MPI call failed.
void check(int code, const char* call);

/// "Open MPI v4.1.4"
std::string library_version();

bool has_started();

/// Whether MPI takes pointers to GPU memory. MPI must have started.
bool is_cuda_aware();

/// Copies within host or GPU memory, unless the data is already in place.
void copy(ConstBuffer from, void* to);

/// Starts MPI, unless the application or an earlier scope has. Throws if the thread level forbids
/// this thread to call MPI.
void start(const Host& host);

/// Finalizes MPI, if `start` started it.
void stop() noexcept;

/// While `stop` waits: see `DistModel::missing_at_exit`.
std::vector<int> missing_at_exit();

/// A job has failed, so `stop` must not count on the other ranks.
void note_failure() noexcept;

/// One of MPI_THREAD_*. `start` must have been called.
int thread_level() noexcept;

/// On a thread that may not call MPI, it leaves that to the next call on one that may. Below
/// MPI_THREAD_MULTIPLE, calls must not overlap.
void free_communicator(MPI_Comm comm);

/// How MPI reduces a pair so that it gives cohort's answers.
struct Arithmetic {
  MPI_Datatype type;
  MPI_Op op;
};
Arithmetic arithmetic_for(DataType type, Op op);

}  // namespace cohort::mpi
