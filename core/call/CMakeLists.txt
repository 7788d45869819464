target_sources(cohort_internal PRIVATE description.cpp topology.cpp)
target_sources(cohort_core PRIVATE validation.cpp)
