# Written in C, so that it also proves the header.
add_executable(c_api_test c_api_test.c)
target_link_libraries(c_api_test PRIVATE cohort::core)
set_target_properties(c_api_test PROPERTIES C_STANDARD 99)

foreach(case operations refusals failures joining)
  add_test(NAME CApi.${case} COMMAND c_api_test ${case})
  set_tests_properties(CApi.${case} PROPERTIES TIMEOUT 60 LABELS c_api_test)
endforeach()

if(TARGET hello_c)
  add_test(NAME CApi.example COMMAND hello_c shm)
  set_tests_properties(CApi.example PROPERTIES
    TIMEOUT 60 LABELS c_api_test PASS_REGULAR_EXPRESSION "^the sum over 3 ranks is 6\n$")
endif()
