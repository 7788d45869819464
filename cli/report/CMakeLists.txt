target_sources(cohort_cli PRIVATE report.cpp)
