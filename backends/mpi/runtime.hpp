// The state that MPI has once per process: its start and end, its thread level, and its operators.
#pragma once

#include <mpi.h>

#include <string>
#include <vector>

#include "cohort/host.hpp"

namespace cohort::mpi {

/// Whether the plugin was compiled with Open MPI's own mpi.h. With the standard ABI of MPI 5 this
/// is false, whichever library is loaded.
#ifdef OPEN_MPI
inline constexpr bool has_open_mpi_abi = true;
#else
inline constexpr bool has_open_mpi_abi = false;
#endif

/// Throws `std::runtime_error`, naming `call`, unless `code` is MPI_SUCCESS.
void check(int code, const char* call);

/// The name and version of the loaded library, such as "Open MPI v4.1.4".
std::string library_version();

/// Who made an MPI library. Any vendor that is not listed counts as `mpich`.
enum class Vendor { open_mpi, mpich, intel, cray };

/// The vendor of the loaded library, which within one ABI may differ from that of mpi.h.
Vendor loaded_vendor();

/// The path by which the MPI library was loaded, or null if it is unknown.
const char* library_path();

/// Whether anyone in this process has initialized MPI.
bool has_started();

/// Whether MPI takes pointers to GPU memory. MPI must have started.
bool is_cuda_aware();

/// Copies within host or GPU memory. Does nothing if `from` is at `to` already.
void copy(ConstBuffer from, void* to);

/// Starts MPI, unless the application or an earlier scope has. Throws if the thread level forbids
/// this thread to call MPI.
void start(const Host& host);

/// Finalizes MPI, if `start` started it.
void stop() noexcept;

/// The ranks for which `stop` is waiting, as `DistModel::missing_at_exit` specifies.
std::vector<int> missing_at_exit();

/// Records that a job has failed, so that `stop` waits at most 10 s for the other ranks.
void note_failure() noexcept;

/// One of MPI_THREAD_*. `start` must have been called.
int thread_level() noexcept;

/// Frees a communicator. If this thread may not call MPI, the next call on a thread that may frees
/// it. Below MPI_THREAD_MULTIPLE, calls must not overlap.
void free_communicator(MPI_Comm comm);

/// The MPI datatype and operator that give cohort's results for one of its types and operators.
struct Arithmetic {
  MPI_Datatype type;
  MPI_Op op;
};
Arithmetic arithmetic_for(DataType type, Op op);

}  // namespace cohort::mpi
