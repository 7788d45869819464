target_sources(cohort_core PRIVATE info.cpp)
