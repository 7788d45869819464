target_sources(cohort_internal PRIVATE departure.cpp recorder.cpp watchdog.cpp)
