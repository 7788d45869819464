target_sources(cohort_cli PRIVATE checkpoint.cpp)
