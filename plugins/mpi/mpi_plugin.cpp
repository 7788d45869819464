#include "backends/mpi/mpi_model.hpp"

COHORT_EXPORT_BACKEND("mpi", cohort::mpi::MpiModel)
