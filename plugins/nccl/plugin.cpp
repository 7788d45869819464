// The entry point of libcohort_nccl.so.
#include "backends/nccl/nccl_model.hpp"

extern "C" COHORT_API const cohort_plugin* cohort_plugin_entry() {
  static const cohort_plugin table = cohort::nccl::NcclModel::make_table();
  return &table;
}
