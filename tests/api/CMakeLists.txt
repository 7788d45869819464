# Written in C, so that it also proves the header.
cohort_add_job(c_api_test c_api_test.c)
set_target_properties(c_api_test PROPERTIES C_STANDARD 99)
if(COHORT_SANITIZE)
  # Only the C++ compiler links the part of the sanitizers that libcohort needs for C++.
  set_target_properties(c_api_test PROPERTIES LINKER_LANGUAGE CXX)
endif()

foreach(case operations refusals failures joining)
  add_test(NAME CApi.${case} COMMAND c_api_test ${case})
  set_tests_properties(CApi.${case} PROPERTIES TIMEOUT 60 LABELS api)
endforeach()

if(TARGET hello_c)
  add_dependencies(c_api_test hello_c)
  add_test(NAME CApi.example COMMAND hello_c shm)
  set_tests_properties(CApi.example PROPERTIES
    TIMEOUT 60 LABELS api PASS_REGULAR_EXPRESSION "^the sum over 3 ranks is 6\n$")
endif()

# A cross build runs none of the tests below, so it need not have DLPack.
if(CMAKE_CROSSCOMPILING)
  return()
endif()
find_package(dlpack REQUIRED)

cohort_add_test(api_test values_test.cpp)
target_link_libraries(api_test PRIVATE dlpack::dlpack)
add_dependencies(api_test c_api_test)
