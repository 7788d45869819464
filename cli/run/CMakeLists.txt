target_sources(cohort_cli PRIVATE relay.cpp run.cpp)
