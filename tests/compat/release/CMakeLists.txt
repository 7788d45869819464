# Builds an earlier release, and what its users would have built with it, for
# scripts/check-compatibility. RELEASE is that release's source, and TODAY is today's build folder.
cmake_minimum_required(VERSION 3.22)
project(cohort_compatibility LANGUAGES C CXX)

# No program remembers where libcohort was, so LD_LIBRARY_PATH alone chooses it.
set(CMAKE_SKIP_RPATH ON)
set(CMAKE_UNITY_BUILD ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_CXX_FLAGS_DEBUG -O0)
set(CMAKE_BUILD_TYPE Debug)

set(COHORT_BUILD_CLI ON CACHE BOOL "")
set(COHORT_BUILD_EXAMPLES ON CACHE BOOL "")
foreach(part GLOO MPI NCCL TORCH FASHION_MNIST)
  set(COHORT_WITH_${part} ON CACHE STRING "")
endforeach()
set(COHORT_WITH_CUDA OFF CACHE STRING "")
add_subdirectory(${RELEASE} release)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${cohort_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/templates)
cohort_add_backend(template ${RELEASE}/plugins/template/template.cpp)
cohort_add_backend(template_c ${RELEASE}/plugins/template_c/template.c)

add_executable(sampler_order ../sampler_order.cpp)
target_link_libraries(sampler_order PRIVATE cohort::core)
add_executable(sampler_position ../sampler_position.cpp)
target_link_libraries(sampler_position PRIVATE cohort::core cohort_libtorch)

# The only program here that is built with today's headers and library.
add_executable(sampler_position_today ../sampler_position.cpp)
target_compile_features(sampler_position_today PRIVATE cxx_std_20)
target_include_directories(sampler_position_today PRIVATE ../../../include)
target_link_libraries(sampler_position_today PRIVATE ${TODAY}/lib/libcohort.so cohort_libtorch)

add_custom_target(checked_programs)
add_dependencies(checked_programs
  cohort_cli cohort_plugins cohort_template cohort_template_c
  hello hello_c restart ship_backend fashion_mnist torch_cnn
  sampler_order sampler_position sampler_position_today)
# Release 1.0 lacks these.
if(TARGET fashion_mnist_elastic)
  add_dependencies(checked_programs fashion_mnist_elastic opencl_training)
endif()
