# A cross build runs none of these tests, so it need not have rapidcheck.
if(CMAKE_CROSSCOMPILING)
  return()
endif()
find_package(rapidcheck REQUIRED)

cohort_add_test(host_test derived_test.cpp mismatch_test.cpp network_test.cpp programs_test.cpp)
target_link_libraries(host_test PRIVATE cohort_conformance rapidcheck ${CMAKE_DL_LIBS})
add_dependencies(host_test cohort_cli cohort_last_element cohort_template fault_job)
