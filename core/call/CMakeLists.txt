target_sources(cohort_core PRIVATE request.cpp topology.cpp)
