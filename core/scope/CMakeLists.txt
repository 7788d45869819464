target_sources(cohort_core PRIVATE
  application.cpp choice.cpp exit.cpp generation_news.cpp generations.cpp
  hierarchy.cpp hierarchy_parts.cpp hierarchy_reductions.cpp join.cpp rail_chunk.cpp
  scope.cpp server_search.cpp spawner.cpp worker.cpp)
