target_sources(cohort_core PRIVATE
  choice.cpp exit.cpp hierarchy.cpp join.cpp scope.cpp server_search.cpp spawner.cpp worker.cpp)
