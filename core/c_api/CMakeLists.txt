target_sources(cohort_core PRIVATE c_api.cpp)
