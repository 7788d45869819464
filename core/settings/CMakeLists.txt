target_sources(cohort_internal PRIVATE settings.cpp)
