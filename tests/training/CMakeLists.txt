cohort_add_test(training_test
  coordinator_test.cpp coordinator_end_test.cpp gradient_sync_test.cpp grid_test.cpp helpers_test.cpp
  logger_test.cpp negotiator_test.cpp sampler_test.cpp saving_test.cpp)

# In these copies the compiler makes every basic block call a counter, which the test defines.
add_library(counted_rounds OBJECT
  ${PROJECT_SOURCE_DIR}/core/training/pending_tensors.cpp
  ${PROJECT_SOURCE_DIR}/core/training/negotiator.cpp)
target_compile_options(counted_rounds PRIVATE -fsanitize-coverage=trace-pc)
target_link_libraries(counted_rounds PRIVATE cohort_internal)
cohort_add_test(pending_tensors_test pending_tensors_test.cpp)
target_link_libraries(pending_tensors_test PRIVATE counted_rounds)

if(COHORT_HAS_NCCL AND COHORT_HAS_CUDA)
  cohort_add_test(training_device_test device_test.cpp)
  target_link_libraries(training_device_test PRIVATE cuda_standin)
  add_dependencies(training_device_test cohort_shm cohort_nccl cohort_cuda_module)
endif()
