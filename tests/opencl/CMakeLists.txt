# These tests run on PoCL, whatever other drivers the machine has.
if(COHORT_HAS_OPENCL)
  find_package(OpenCL 2.0 REQUIRED QUIET)
  cmake_path(GET OpenCL_LIBRARY PARENT_PATH loader_folder)
  find_file(COHORT_POCL_ICD pocl.icd HINTS ${loader_folder}/../etc/OpenCL/vendors
    PATHS /etc/OpenCL/vendors NO_DEFAULT_PATH)
endif()
if(NOT COHORT_HAS_OPENCL OR NOT COHORT_POCL_ICD)
  if(COHORT_WITH_OPENCL)
    cohort_add_test(opencl_test skipped_test.cpp)
  endif()
  return()
endif()

find_package(dlpack REQUIRED)

add_library(opencl_driver_without_svm MODULE driver_without_svm.cpp)
target_include_directories(opencl_driver_without_svm SYSTEM PRIVATE ${OpenCL_INCLUDE_DIRS})
target_compile_definitions(opencl_driver_without_svm PRIVATE CL_TARGET_OPENCL_VERSION=200)
set_target_properties(opencl_driver_without_svm PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

cohort_add_test(opencl_test conformance_test.cpp connections_test.cpp faults_test.cpp on_pocl.cpp
  platform_test.cpp queues_test.cpp training_test.cpp
  ${PROJECT_SOURCE_DIR}/backends/opencl/connections.cpp)
target_include_directories(opencl_test PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(opencl_test PRIVATE OpenCL::OpenCL cohort_conformance dlpack::dlpack)
add_dependencies(opencl_test cohort_cli opencl_driver_without_svm)
target_compile_definitions(opencl_test PRIVATE POCL_ICD="${COHORT_POCL_ICD}"
  DRIVER_WITHOUT_SVM="$<TARGET_FILE:opencl_driver_without_svm>")

if(TARGET opencl_training)
  target_sources(opencl_test PRIVATE example_test.cpp)
  add_dependencies(opencl_test opencl_training)
endif()
