#include "backends/mpi/mpi_model.hpp"

namespace {

// The horovod backend is the MPI backend with a flag that makes `GradientSync` negotiate the order
// of its buckets, as Horovod does. "auto" never chooses it.
class HorovodModel final : public cohort::mpi::MpiModel {
 public:
  using MpiModel::MpiModel;

  static cohort::BackendFacts probe() {
    cohort::BackendFacts facts = MpiModel::probe();
    facts.flags |= COHORT_NEGOTIATED;
    facts.priority = 0;
    return facts;
  }
};

}  // namespace

extern "C" COHORT_API const cohort_plugin* cohort_plugin_entry() {
  static const cohort_plugin table = cohort::mpi::MpiModel::make_table<HorovodModel>("horovod");
  return &table;
}
