target_sources(cohort_internal PRIVATE
  address_store.cpp apply_settings.cpp clouds.cpp elastic_launch.cpp hostlist.cpp interfaces.cpp launch.cpp
  launchers.cpp rendezvous.cpp slurm.cpp)
target_link_libraries(cohort_internal PRIVATE nlohmann_json::nlohmann_json)
