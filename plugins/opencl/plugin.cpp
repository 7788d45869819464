// Exports the backend "opencl".
#include "backends/opencl/opencl_model.hpp"

COHORT_EXPORT_BACKEND("opencl", cohort::opencl::OpenclModel)
