set(check ${CMAKE_CURRENT_SOURCE_DIR}/check-samples ${CMAKE_CXX_COMPILER} ${CMAKE_C_COMPILER})
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
add_test(NAME Docs.SamplesCompile COMMAND ${check} ${pages})

add_test(NAME Docs.ABrokenSampleIsNamed COMMAND ${check} ${CMAKE_CURRENT_SOURCE_DIR}/broken.md)
set_tests_properties(Docs.ABrokenSampleIsNamed PROPERTIES
  PASS_REGULAR_EXPRESSION "broken.md:5:.*a sample does not compile")

# A sample may hand MPI's communicator to cohort.
list(JOIN MPI_CXX_HEADER_DIR ":" more_headers)
set_tests_properties(Docs.SamplesCompile Docs.ABrokenSampleIsNamed PROPERTIES
  TIMEOUT 300 LABELS docs ENVIRONMENT_MODIFICATION "CPATH=path_list_append:${more_headers}")
