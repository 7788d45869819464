find_package(dlpack REQUIRED)
find_package(rapidcheck REQUIRED)

cohort_add_test(operations_test
  arguments_test.cpp async_test.cpp conformance_test.cpp groups_test.cpp programs_test.cpp
  values_test.cpp)
target_link_libraries(operations_test PRIVATE cohort_conformance dlpack::dlpack rapidcheck)

add_executable(print_topology print_topology.cpp)
target_link_libraries(print_topology PRIVATE cohort::core)
add_dependencies(operations_test cohort_cli cohort_template print_topology)
