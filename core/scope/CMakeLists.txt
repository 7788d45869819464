target_sources(cohort_core PRIVATE
  choice.cpp exit.cpp hierarchy.cpp join.cpp scope.cpp spawner.cpp worker.cpp)
