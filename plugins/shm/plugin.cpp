#include "backends/shm/shm_model.hpp"

COHORT_EXPORT_BACKEND("shm", cohort::shm::ShmModel)
