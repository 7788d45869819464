target_sources(cohort_core PRIVATE job.cpp recorder.cpp watchdog.cpp)
