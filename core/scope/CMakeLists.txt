target_sources(cohort_core PRIVATE
  choice.cpp exit.cpp info.cpp join.cpp parallel.cpp scope.cpp stop_request.cpp)
