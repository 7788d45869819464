find_package(CUDAToolkit QUIET)
cohort_part(cuda "${CUDAToolkit_FOUND}" "the CUDA Toolkit")
if(NOT COHORT_HAS_CUDA)
  return()
endif()

# The dash keeps it out of the listing of backends, which are libcohort_<name>.so.
add_library(cohort_cuda_module MODULE module.cpp)
target_link_libraries(cohort_cuda_module PRIVATE cohort::headers CUDA::cudart)
# With RUNPATH in place of RPATH, LD_LIBRARY_PATH can choose CUDA's runtime. conda's compilers
# default to RPATH.
target_link_options(cohort_cuda_module PRIVATE LINKER:--enable-new-dtags
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/module.map")
set_target_properties(cohort_cuda_module PROPERTIES
  OUTPUT_NAME cohort-cuda INSTALL_RPATH_USE_LINK_PATH ON)
