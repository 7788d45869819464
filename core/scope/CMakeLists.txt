target_sources(cohort_core PRIVATE choice.cpp exit.cpp hierarchy.cpp join.cpp scope.cpp worker.cpp)
