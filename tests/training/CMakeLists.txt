cohort_add_test(training_test
  coordinator_test.cpp decisions_test.cpp gradient_sync_test.cpp helpers_test.cpp trace_test.cpp)
find_package(nlohmann_json REQUIRED)
target_link_libraries(training_test PRIVATE nlohmann_json::nlohmann_json)

if(TARGET fashion_mnist)
  cohort_add_test(examples_test examples_test.cpp)
  target_link_libraries(examples_test PRIVATE fashion_mnist_data)
  add_dependencies(examples_test fashion_mnist hello)
endif()

if(COHORT_HAS_NCCL AND COHORT_HAS_CUDA)
  cohort_add_test(training_device_test device_test.cpp)
  target_link_libraries(training_device_test PRIVATE cuda_standin)
  add_dependencies(training_device_test cohort_shm cohort_nccl cohort_cuda_module)
endif()
