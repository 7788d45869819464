if(NOT COHORT_HAS_NCCL)
  return()
endif()
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
find_package(NCCL REQUIRED QUIET)

add_executable(versus_nccl versus_nccl.cpp)
target_include_directories(versus_nccl PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(versus_nccl PRIVATE cohort::core NCCL::nccl)
