// For LD_PRELOAD: an MPI that provides no more than MPI_THREAD_SERIALIZED. It makes `cohort check`
// take the path of the lower thread levels. Like MPICH 5, it also adds an exit handler as it
// starts, which must find MPI finalized.
#include <mpi.h>

#include <cstdio>
#include <cstdlib>

extern "C" [[gnu::visibility("default")]] int MPI_Init_thread(int* argc, char*** argv,
                                                              int /*required*/, int* provided) {
  const int code = PMPI_Init_thread(argc, argv, MPI_THREAD_SERIALIZED, provided);
  if (*provided == MPI_THREAD_SERIALIZED)
    std::fputs("MPI provides MPI_THREAD_SERIALIZED\n", stderr);
  std::atexit([] {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) std::_Exit(3);
  });
  return code;
}
