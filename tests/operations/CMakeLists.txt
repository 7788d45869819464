# These tests start the cohort command, which an emulated program cannot do.
if(CMAKE_CROSSCOMPILING)
  return()
endif()

find_package(dlpack REQUIRED)
find_package(rapidcheck REQUIRED)

cohort_add_test(operations_test
  arguments_test.cpp async_test.cpp conformance_test.cpp groups_test.cpp programs_test.cpp
  values_test.cpp)
target_link_libraries(operations_test PRIVATE cohort_conformance dlpack::dlpack rapidcheck)

add_executable(print_topology print_topology.cpp)
target_link_libraries(print_topology PRIVATE cohort::core)
add_dependencies(operations_test cohort_cli cohort_template cohort_template_c cohort_last_element
  print_topology)
