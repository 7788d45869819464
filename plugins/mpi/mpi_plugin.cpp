#include "backends/mpi/mpi_model.hpp"

extern "C" COHORT_API const cohort_plugin* cohort_plugin_entry() {
  static const cohort_plugin table =
      cohort::mpi::MpiModel::make_table<cohort::mpi::MpiModel>("mpi");
  return &table;
}
