target_sources(cohort_cli PRIVATE bench.cpp measure.cpp)
