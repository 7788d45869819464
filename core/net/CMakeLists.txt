target_sources(cohort_internal PRIVATE socket.cpp)
