target_sources(cohort_internal PRIVATE misspelt.cpp settings.cpp)
