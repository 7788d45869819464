target_sources(cohort_internal PRIVATE recorder.cpp watchdog.cpp)
