#include "backends/nccl/nccl_model.hpp"

COHORT_EXPORT_BACKEND("nccl", cohort::nccl::NcclModel)
