target_sources(cohort_internal PRIVATE
  clouds.cpp hostlist.cpp init_method.cpp interfaces.cpp launch.cpp launchers.cpp noticeboard.cpp
  rendezvous.cpp slurm.cpp)
target_link_libraries(cohort_internal PRIVATE nlohmann_json::nlohmann_json)
