target_sources(cohort_core PRIVATE hierarchy.cpp)
