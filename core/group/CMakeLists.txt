target_sources(cohort_core PRIVATE group.cpp lane.cpp)
target_sources(cohort_internal PRIVATE budget.cpp)
