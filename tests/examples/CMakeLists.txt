if(NOT COHORT_BUILD_EXAMPLES)
  return()
endif()

cohort_add_test(examples_test restart_test.cpp shipped_backend_test.cpp)
add_dependencies(examples_test cohort_cli restart ship_backend)

if(TARGET fashion_mnist)
  target_sources(examples_test PRIVATE examples_test.cpp)
  target_link_libraries(examples_test PRIVATE fashion_mnist_data)
  add_dependencies(examples_test fashion_mnist fashion_mnist_elastic hello)
endif()
