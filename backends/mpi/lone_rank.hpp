// An MPI that does not understand its launcher starts each process as a world of one, and reports
// no error. This tells that from a job of one.
#pragma once

namespace cohort::mpi {

/// Reads the launcher's variables, the first time that it is called. Call it before starting MPI,
/// which may set some of them itself.
void note_launcher();

/// For an MPI_COMM_WORLD of one rank. Throws if the launcher may have started more.
void require_job_of_one();

}  // namespace cohort::mpi
