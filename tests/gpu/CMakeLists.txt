if(NOT COHORT_HAS_NCCL OR NOT COHORT_HAS_CUDA)
  return()
endif()

cohort_add_test(gpu_test commands_test.cpp faults_test.cpp standin_test.cpp streams_test.cpp)
target_link_libraries(gpu_test PRIVATE cuda_standin)
add_dependencies(gpu_test cohort_cli cohort_shm cohort_nccl cohort_cuda_module)
