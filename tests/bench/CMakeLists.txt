find_package(nlohmann_json REQUIRED)

cohort_add_test(bench_test bench_test.cpp)
target_link_libraries(bench_test PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(bench_test cohort_cli cohort_shm cohort_last_element)
