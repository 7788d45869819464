add_executable(hello_c hello.c)
target_link_libraries(hello_c PRIVATE cohort::core)
