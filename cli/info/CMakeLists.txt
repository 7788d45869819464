target_sources(cohort_cli PRIVATE info.cpp)
