add_executable(restart restart.cpp)
target_link_libraries(restart PRIVATE cohort::core)
