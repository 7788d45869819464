// own_mpi_job BACKEND, under mpirun: an application that starts MPI itself and lends cohort half of
// its ranks, twice. It prints one line per rank.
#include <cstdio>

#include "cohort/cohort.hpp"
#include "cohort/mpi.hpp"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);

  std::string seen;
  for (int scope = 0; scope < 2; ++scope) {
    const cohort::Parallel parallel(argv[1], cohort::with_mpi_communicator(half));
    std::vector<int> data(10'000, rank);
    cohort::all_reduce_async(data).wait();
    seen += " [" + std::to_string(cohort::get_rank()) + " of " +
            std::to_string(cohort::get_world_size()) + " sum " + std::to_string(data.back()) + ']';
  }
  {
    const cohort::Parallel whole(argv[1]);
    seen += " whole " + std::to_string(cohort::all_reduce_value(1));
  }

  int total = 0;
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  std::printf("%d:%s then %d\n", rank, seen.c_str(), total);
  MPI_Comm_free(&half);
  MPI_Finalize();
}
