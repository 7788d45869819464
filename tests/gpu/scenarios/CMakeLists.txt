# What scripts/test-gpu runs besides the command and the benchmarks. It needs no GoogleTest, so the
# top folder adds it even to a build without tests.
if(NOT COHORT_HAS_NCCL OR NOT COHORT_HAS_CUDA)
  return()
endif()
find_package(CUDAToolkit REQUIRED QUIET)

add_executable(gpu_scenarios calls.cpp graphs.cpp main.cpp recovery.cpp training.cpp workbench.cpp)
target_link_libraries(gpu_scenarios PRIVATE cohort::core CUDA::cudart Threads::Threads ${CMAKE_DL_LIBS})
# With RUNPATH in place of RPATH, LD_LIBRARY_PATH can choose CUDA's runtime.
target_link_options(gpu_scenarios PRIVATE LINKER:--enable-new-dtags)
cohort_optimise_lightly(gpu_scenarios)

add_library(own_nccl_host MODULE own_nccl_host.c)
target_link_libraries(own_nccl_host PRIVATE Threads::Threads)
