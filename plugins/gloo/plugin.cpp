#include "backends/gloo/gloo_model.hpp"

COHORT_EXPORT_BACKEND("gloo", cohort::gloo_backend::GlooModel)
