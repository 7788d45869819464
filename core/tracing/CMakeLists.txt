target_sources(cohort_core PRIVATE collection.cpp timeline.cpp tracer.cpp)
target_link_libraries(cohort_core PRIVATE nlohmann_json::nlohmann_json)
