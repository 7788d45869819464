cohort_add_test(tracing_test trace_test.cpp)
target_link_libraries(tracing_test PRIVATE nlohmann_json::nlohmann_json)
