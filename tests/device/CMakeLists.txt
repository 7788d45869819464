if(NOT COHORT_HAS_NCCL OR NOT COHORT_HAS_CUDA)
  return()
endif()

find_package(dlpack REQUIRED)

cohort_add_test(device_test batches_test.cpp graphs_test.cpp host_backend_test.cpp plugin_tables_test.cpp
  commands_test.cpp elastic_test.cpp faults_test.cpp standin_test.cpp streams_test.cpp)
target_link_libraries(device_test PRIVATE cuda_standin cohort_conformance dlpack::dlpack)
target_sources(device_test PRIVATE nccl_test.cpp standin_nccl_test.cpp)
add_dependencies(device_test cohort_cli cohort_shm cohort_nccl cohort_cuda_module loading_job)
if(COHORT_HAS_MPI)
  add_dependencies(device_test standin_cuda_aware_mpi)
endif()
