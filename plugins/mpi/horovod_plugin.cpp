#include "backends/mpi/mpi_model.hpp"

namespace {

// MPI, with the training layer negotiating each tensor as Horovod does.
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

COHORT_EXPORT_BACKEND("horovod", HorovodModel)
