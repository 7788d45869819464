if(NOT COHORT_HAS_OPENCL)
  return()
endif()

find_package(OpenCL 2.0 REQUIRED QUIET)
add_executable(opencl_training training.cpp)
target_compile_definitions(opencl_training PRIVATE CL_TARGET_OPENCL_VERSION=200)
target_link_libraries(opencl_training PRIVATE cohort::core OpenCL::OpenCL)
add_dependencies(opencl_training cohort_opencl)
