add_executable(training_bench training_bench.cpp)
target_link_libraries(training_bench PRIVATE cohort::core cohort_internal)
